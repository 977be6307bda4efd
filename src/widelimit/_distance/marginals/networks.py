"""Measures a network of ours, by sampling what its last layer reads.

The shape of an output's law is measured to a relative error that does not depend on the width.
Its variance differs from the limit's by 1/width, under noise of √(1/width) for each draw, so a
wide network is better measured at a narrower width. That leaves an error of second order. The
widths and the numbers of draws follow from the graph's size alone.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from widelimit._distance.marginals.contrasts import MOST_CONTRASTS, choose_contrasts
from widelimit._distance.marginals.histograms import (
    MOST_REPLICATES,
    Histograms,
    drawn_outputs,
)
from widelimit._distance.marginals.measurement import Measurement, VarianceGap
from widelimit._finite.sampling.finite import require_room
from widelimit._finite.sampling.layerwise import (
    MOST_SHARING,
    Layerwise,
    feature_nanoseconds,
    last_features,
)
from widelimit._finite.subject import NetworkSubject
from widelimit._limit.kernels import kernel_diagonals, kernel_matrices
from widelimit._networks import Network, layers
from widelimit._networks.graph import Graph, Node, is_gaussian, lower
from widelimit._networks.graph.patterns import affine_nodes, input_shape
from widelimit._networks.graph.rescaling import next_fitting_width, with_gaussian_laws, with_width
from widelimit._support.budget import Budget, require_effort
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError
from widelimit._support.floats import ratio
from widelimit._support.jackknife import BATCHES
from widelimit._support.parallel import SERIAL, Runner, spans
from widelimit._support.streams import root_stream

_CHUNK_ENTRIES = 2**17
_OUTPUTS = 4e6  # For the histograms, at effort 1.
_DRAWS_PER_CONTRAST = 256  # With fewer, the jackknife no longer removes the bias of a square.
_LEAST_CONTRASTS = 4
_PILOT_DRAWS = 16
_LEAST_TRIAL, _MOST_TRIAL = 1 / 64, 1 / 8  # Shares of the draws. A larger trial would save little.
_RESOLVED = 1e-10  # A smaller variance of a difference, relative to K, is lost in K's rounding.
_ROUNDING = 1e-12  # A smaller difference of features, relative to their size, has too few digits.

_BUDGET = Budget(nanoseconds=5e9, least=512, most=1.5e6)
_DRAW_COST = 300.0  # Nanoseconds to enter a draw in the histograms,
_FEATURE_COST = 8.0  # each of its features,
_CHANNEL_COST = 40.0  # and each of its channels.
_LEAST_WIDTH = 4  # Below it, the terms of second order are as large as the first.
_MOST_WIDTH = 4096  # Beyond it, they are far below the noise.
_CHANNEL_SHARE = 0.3  # Of the budget, where every channel is a draw.
_APART = 4  # The ratio of two widths whose variances are compared.
# The distance's relative errors are about depth / width, and √(_NOISE × width / depth / draws).
_NOISE = 0.8


class SampledWidth(NamedTuple):
    graph: Graph[Node]
    width: int
    draws: int  # Of networks, each on one contrast.
    cost: float  # Nanoseconds for a draw, over the level's share of the budget.

    @property
    def depth(self) -> int:
        return max(len(affine_nodes(self.graph)) - 1, 1)

    def chunk(self, inputs: Array) -> int:
        """Draws at once: a power of two, so that networks can share their weights evenly."""
        entries = Layerwise(self.graph, inputs[0]).entries
        least = 1 if any(len(node.shape) > 1 for node in self.graph.nodes[1:]) else MOST_SHARING
        size = 2 ** (max(_CHUNK_ENTRIES // entries, least).bit_length() - 1)
        require_room(size * entries)
        return size

    def features(self, inputs: Array, generator: np.random.Generator) -> Array:
        """φ, or for a pair its difference, times the deviation of the last layer's weights."""
        last, values = self.graph.last, last_features(self.graph, inputs, generator)
        features = values[:, 0] - values[:, 1] if values.shape[1] == 2 else values[:, 0]
        return features * math.sqrt(last.op.weight_variance / last.fan_in)


def measure_network(
    subject: NetworkSubject,
    of: str,
    effort: float,
    stream: np.random.SeedSequence,
    enough: float = 0.0,
) -> Measurement | None:
    """None if no contrast has any variance.

    If a range of ± `enough` times the value will do, a trial sample finds the share of the draws
    that it takes. Fresh draws then give the result, so stopping early does not bias its range.
    """
    net, graph, x, runner = subject.net, subject.graph, subject.x, subject.runner
    generator = np.random.default_rng(stream.spawn(1)[0])
    by_channel = _has_independent_channels(graph)
    is_unbiased = by_channel or not graph.last.input_is_random
    # For other laws the kernel is good to 0.1% at best, so a wider network stands for the limit.
    knows_limit = is_unbiased or is_gaussian(graph) or not _can_rescale(subject)
    plan = _plan_sampled_widths(subject, of, effort, knows_limit)
    most = round(MOST_CONTRASTS * math.sqrt(effort))
    if not by_channel:
        most = min(most, plan[-1].draws // _DRAWS_PER_CONTRAST)
    most = max(most, _LEAST_CONTRASTS)
    contrasts = choose_contrasts(of, x, _candidates(subject, of), most, generator)
    inputs, limit = x[contrasts.rows], None
    if knows_limit and not is_unbiased:
        limit = _limit_variances(net, inputs, runner)
        if limit is None and _can_rescale(subject):
            plan = _plan_sampled_widths(subject, of, effort, knows_limit=False)

    bias = math.sqrt(graph.last.op.bias_variance) if of == "outputs" else 0.0
    units = np.sqrt(limit) if limit is not None else _pilot_deviations(plan[-1], inputs, generator)
    if limit is None and contrasts.are_pairs:
        units[units < _ROUNDING * _pilot_deviations(plan[-1], inputs[:, :1], generator)] = 0
    elif limit is None:
        units = np.hypot(units, bias)
    contrasts, inputs, units = contrasts.kept(units > 0), inputs[units > 0], units[units > 0]
    if not len(units):
        return None

    def measured(share: float, stream: np.random.SeedSequence) -> Measurement:
        levels = [each._replace(draws=round(share * each.draws)) for each in plan]
        filled = [
            _Sampler(level, inputs, units, bias, share * effort).run(stream, runner)
            for level in levels
        ]

        variance_gap = None
        if limit is not None or len(plan) > 1:
            variances = [each.mean_variances() + (bias / units) ** 2 for each in filled]
            narrow, wide = plan[0].width, plan[1].width if len(plan) > 1 else math.inf
            change = ratio(variances[0], variances[1]) if len(plan) > 1 else variances[0]
            rate = np.log(np.maximum(change, 1e-30)) / (1 / narrow - 1 / wide)
            variance_gap = VarianceGap(rate, narrow, wide, float(np.median(filled[0].spreads())))
        nearest = -1 if plan[-1].width <= (subject.width or 1) else 0
        sampled = " and ".join(
            f"{each.draws:,} networks of width {each.width:,}" for each in levels
        )
        return Measurement(
            histograms=filled[nearest],
            contrasts=contrasts,
            width=plan[nearest].width,
            laws=graph.last.op._laws,
            bias=bias / units,
            depth=plan[nearest].depth,
            method=f"the last layer's input in {sampled}, on {contrasts}",
            by_channel=by_channel,
            variance_gap=variance_gap,
        )

    least = max(_BUDGET.least, 0 if by_channel else _DRAWS_PER_CONTRAST * len(units))
    trial, share = max(_LEAST_TRIAL, least / min(each.draws for each in plan)), 1.0
    if enough and trial <= _MOST_TRIAL:
        rough = measured(trial, root_stream(generator)).at(subject.width or 1)
        if rough.lower:
            excess = (rough.upper / rough.value - 1) / enough
            share = min(trial * max(excess**2, 2), 1)
    return measured(share, stream)


def _candidates(subject: NetworkSubject, of: str) -> np.ndarray:
    net, x, rows = subject.net, subject.x, np.arange(len(subject.x))
    if of == "differences":
        return np.unique(subject.distinct[1], return_index=True)[1]
    # Blank rows may be most of a table, and without biases they have no variance.
    blank = ~x.reshape(len(x), -1).any(axis=1)
    if blank.any() and not blank.all():
        (variance,) = kernel_diagonals(with_gaussian_laws(net), x[blank][:1], ("nngp",), SERIAL)
        return rows if variance.any() else rows[~blank]
    return rows


def _limit_variances(net: Network, inputs: Array, runner: Runner) -> Array | None:
    """Of each contrast, from the kernel. None if the kernel does not resolve all that vary."""
    if inputs.shape[1] == 1:
        return kernel_diagonals(net, inputs[:, 0], ("nngp",), runner)[0]
    kernels = np.array([kernel_matrices(net, pair, None, ("nngp",), SERIAL)[0] for pair in inputs])
    traces = kernels[:, 0, 0] + kernels[:, 1, 1]
    variances = traces - 2 * kernels[:, 0, 1]
    return variances if (variances >= _RESOLVED * traces).all() else None


def _pilot_deviations(level: SampledWidth, inputs: Array, generator: np.random.Generator) -> Array:
    """Roughly, for each contrast. One that is 0 in a few draws may vary rarely, so it gets more."""
    deviations = np.zeros(len(inputs))
    for draws in (_PILOT_DRAWS, max(level.draws // 8 // len(inputs), _PILOT_DRAWS)):
        contrasts = np.tile(np.flatnonzero(deviations == 0), draws)
        for span in spans(len(contrasts), level.chunk(inputs)):
            features = level.features(inputs[contrasts[span]], generator)
            lengths = np.hypot.reduce(features, axis=1, initial=0.0)
            np.hypot.at(deviations, contrasts[span], lengths / math.sqrt(draws))
    return deviations


class _Sampler(NamedTuple):
    """Fills the histograms of some contrasts at one width."""

    level: SampledWidth
    inputs: Array
    units: Array  # Each contrast's rough deviation.
    bias: float
    effort: float

    def run(self, stream: np.random.SeedSequence, runner: Runner) -> Histograms:
        tasks, contrasts = BATCHES * math.ceil(self.effort), len(self.inputs)
        fill = functools.partial(self.fill, max(math.ceil(self.level.draws / tasks), 2 * contrasts))
        histograms = Histograms.empty(BATCHES, contrasts)
        for index, part in enumerate(runner.map(fill, stream.spawn(tasks), "Sampling features")):
            histograms.batch(index).add(part)
        return histograms

    def fill(self, draws: int, stream: np.random.SeedSequence) -> Histograms:
        level, inputs, units, bias, effort = self
        generator, histograms = np.random.default_rng(stream), Histograms.empty(len(inputs))
        laws, chunk = level.graph.last.op._laws, level.chunk(inputs)
        sums = level.width if _has_independent_channels(level.graph) else 1
        replicates = int(np.clip(effort * _OUTPUTS / level.draws, 1, MOST_REPLICATES))
        draws += -draws % min(chunk, MOST_SHARING)
        for span in spans(draws, chunk):
            contrasts = np.arange(span.start, span.stop) % len(inputs)
            features = level.features(inputs[contrasts], generator) / units[contrasts, None]
            by_sum = features.reshape(len(contrasts), -1, sums) * math.sqrt(sums)
            histograms.add_moments(contrasts, by_sum, laws.weights)
            outputs = drawn_outputs(features, laws, bias / units[contrasts], replicates, generator)
            histograms.add_outputs(contrasts, outputs)
        return histograms


def _has_independent_channels(graph: Graph[Node]) -> bool:
    """Whether the last layer reads one hidden layer, whose channels never meet."""
    meeting = layers.LayerNorm | layers.Attend | layers.Join
    return len(affine_nodes(graph)) == 2 and not any(isinstance(n.op, meeting) for n in graph.nodes)


def _can_rescale(subject: NetworkSubject) -> bool:
    try:
        return bool(subject.width and subject.fitting_width(1))
    except NotCoveredError:
        return False


def _plan_sampled_widths(
    subject: NetworkSubject, of: str, effort: float, knows_limit: bool
) -> list[SampledWidth]:
    """One level, or if the limit's variance is not known, a narrow and a wide one."""
    net, graph, rows = subject.net, subject.graph, 2 if of == "differences" else 1
    own, by_channel = subject.width or 1, _has_independent_channels(graph)

    def level(width: int, share: float = 1.0) -> SampledWidth:
        sized = graph
        if width != own:
            width = next_fitting_width(net, graph, width)
            sized = lower(with_width(net, graph, width), input_shape(graph))
        cost = feature_nanoseconds(sized, rows) + _DRAW_COST + _FEATURE_COST * sized.last.fan_in
        cost += _CHANNEL_COST * width if by_channel else 0
        draws = int(_BUDGET.affordable(cost, effort, share))
        return SampledWidth(sized, width, draws, cost / share)

    widths = [own]
    while _can_rescale(subject) and widths[-1] > _LEAST_WIDTH:
        widths.append(min(widths[-1] * 2 // 3, _MOST_WIDTH))
    if by_channel:
        # Every channel is a draw, so far fewer networks will do.
        fits = (level(width, _CHANNEL_SHARE) for width in widths if width <= _MOST_WIDTH)
        plan = [next((each for each in fits if each.draws >= 4 * _BUDGET.least), level(widths[-1]))]
    elif knows_limit:
        plan = min(([level(width)] for width in widths), key=lambda each: _error(each, own))
    else:
        narrow = {own, *(max(width // _APART, min(_LEAST_WIDTH, own)) for width in widths)}
        pairs = ([level(width, 0.4), level(_APART * width, 0.6)] for width in sorted(narrow))
        plan = min(pairs, key=lambda each: _error(each, own))
    needed = max(_BUDGET.least_effort(each.cost) for each in plan)
    remedy = "Use smaller inputs or fewer layers, or narrow its widest layers"
    require_effort(needed, effort, "This network", remedy)
    return [each._replace(draws=max(each.draws, _BUDGET.least)) for each in plan]


def _error(plan: list[SampledWidth], own: int) -> float:
    """The relative error of the distance that `plan` would give at the width `own`."""
    narrow, *wide = plan
    # A wider network that stands for the limit is itself off by this share of the narrow one's gap.
    reference_error = 1 / _APART if wide else 0.0
    width_change_error = 0.0 if narrow.width == own else 1.0
    bias = narrow.depth / narrow.width * (width_change_error + reference_error)
    variance = sum(narrow.width**2 / each.width / (each.draws + 1e-9) for each in plan)
    return math.hypot(bias, math.sqrt(_NOISE * variance / narrow.depth) / (1 - reference_error))
