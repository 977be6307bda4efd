"""Measures a network of ours, by sampling what its last layer reads."""

import functools
import math

import numpy as np

from widelimit._distance.marginals import sampled_widths
from widelimit._distance.marginals.contrasts import MOST_CONTRASTS, choose_contrasts
from widelimit._distance.marginals.histograms import BATCHES, Histograms, drawn_outputs
from widelimit._distance.marginals.measurement import (
    Measurement,
    VarianceGap,
    mean_variances,
    spreads,
)
from widelimit._distance.marginals.sampled_widths import SampledWidth
from widelimit._finite.sampling.finite import require_room
from widelimit._finite.sampling.layerwise import Layerwise
from widelimit._finite.sampling.shared import MOST_SHARING, last_features
from widelimit._finite.subject import NetworkSubject
from widelimit._limit.kernels import kernel_diagonals, kernel_matrices
from widelimit._networks import Network
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._networks.graph.rescaling import with_gaussian_laws
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import SERIAL, Runner, spans

_CHUNK_ENTRIES = 2**17
_OUTPUTS = 4e6  # For the histograms, at effort 1.
_DRAWS_PER_CONTRAST = 256  # With fewer, the jackknife no longer removes the bias of a square.
_LEAST_CONTRASTS = 4
_PILOT_DRAWS = 16
_RESOLVED = 1e-10  # A smaller variance of a difference, relative to K, is lost in K's rounding.
_ROUNDING = 1e-12  # A smaller difference of features, relative to their size, has too few digits.


def measure_network(
    subject: NetworkSubject, of: str, effort: float, stream: np.random.SeedSequence
) -> tuple[Measurement | None, str]:
    """None if no contrast has any variance. Also a phrase on what was sampled."""
    net, graph, x, runner = subject.net, subject.graph, subject.x, subject.runner
    generator = np.random.default_rng(stream.spawn(1)[0])
    by_channel, rows = (
        sampled_widths.has_independent_channels(graph),
        2 if of == "differences" else 1,
    )
    is_unbiased = by_channel or not graph.last.input_is_random
    # For other laws the kernel is good to 0.1% at best, so a wider network stands for the limit.
    knows_limit = is_unbiased or is_gaussian(graph) or not sampled_widths.can_rescale(subject)
    plan = sampled_widths.plan_sampled_widths(subject, rows, effort, knows_limit)
    most = round(MOST_CONTRASTS * math.sqrt(effort))
    if not by_channel:
        most = min(most, plan[-1].draws // _DRAWS_PER_CONTRAST)
    contrasts = choose_contrasts(
        of, x, _candidates(subject, of), max(most, _LEAST_CONTRASTS), generator
    )
    limit = None
    if knows_limit and not is_unbiased:
        limit = _limit_variances(net, x[contrasts.rows], runner)
        if limit is None and sampled_widths.can_rescale(subject):
            plan = sampled_widths.plan_sampled_widths(subject, rows, effort, knows_limit=False)

    inputs = x[contrasts.rows]
    bias = math.sqrt(graph.last.op.bias_variance) if of == "outputs" else 0.0
    units = np.sqrt(limit) if limit is not None else _pilot_deviations(plan[-1], inputs, generator)
    if limit is None and contrasts.are_pairs:
        units[units < _ROUNDING * _pilot_deviations(plan[-1], inputs[:, :1], generator)] = 0
    elif limit is None:
        units = np.hypot(units, bias)
    contrasts, inputs, units = contrasts.kept(units > 0), inputs[units > 0], units[units > 0]
    if not len(units):
        return None, ""
    filled = [_sample(level, inputs, units, bias, effort, stream, runner) for level in plan]

    variance_gap = None
    if limit is not None or len(plan) > 1:
        variances = [mean_variances(each) + (bias / units) ** 2 for each in filled]
        narrow, wide = plan[0].width, plan[1].width if len(plan) > 1 else math.inf
        change = ratio(variances[0], variances[1]) if len(plan) > 1 else variances[0]
        rate = np.log(np.maximum(change, 1e-30)) / (1 / narrow - 1 / wide)
        variance_gap = VarianceGap(rate, narrow, wide, float(np.median(spreads(filled[0]))))
    nearest = -1 if plan[-1].width <= (subject.width or 1) else 0
    found = Measurement(
        histograms=filled[nearest],
        contrasts=contrasts,
        width=plan[nearest].width,
        laws=graph.last.op._laws,
        bias=bias / units,
        depth=max(len(affine_nodes(graph)) - 1, 1),
        by_channel=by_channel,
        variance_gap=variance_gap,
    )
    sampled = " and ".join(f"{each.draws:,} networks of width {each.width:,}" for each in plan)
    return found, f"the last layer's input in {sampled}, on {contrasts}"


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


def _chunk(level: SampledWidth, inputs: Array) -> int:
    """A power of two, so that networks can share their weights evenly."""
    entries = Layerwise(level.graph, inputs[0]).entries
    has_positions = any(len(node.shape) > 1 for node in level.graph.nodes[1:])
    size = (
        1 << max(_CHUNK_ENTRIES // entries, 1 if has_positions else MOST_SHARING).bit_length() - 1
    )
    require_room(size * entries)
    return size


def _features(level: SampledWidth, inputs: Array, generator: np.random.Generator) -> Array:
    """φ, or for a pair its difference, times the deviation of the last layer's weights."""
    last, values = level.graph.last, last_features(level.graph, inputs, generator)
    features = values[:, 0] - values[:, 1] if values.shape[1] == 2 else values[:, 0]
    return features * math.sqrt(last.op.weight_variance / last.fan_in)


def _pilot_deviations(level: SampledWidth, inputs: Array, generator: np.random.Generator) -> Array:
    """Roughly, for each contrast. One that is 0 in a few draws may vary rarely, so it gets more."""
    deviations = np.zeros(len(inputs))
    for draws in (_PILOT_DRAWS, max(level.draws // 8 // len(inputs), _PILOT_DRAWS)):
        contrasts = np.tile(np.flatnonzero(deviations == 0), draws)
        for span in spans(len(contrasts), _chunk(level, inputs)):
            lengths = np.hypot.reduce(
                _features(level, inputs[contrasts[span]], generator), axis=1, initial=0.0
            )
            np.hypot.at(deviations, contrasts[span], lengths / math.sqrt(draws))
    return deviations


def _sample(
    level: SampledWidth,
    inputs: Array,
    units: Array,
    bias: float,
    effort: float,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Histograms:
    tasks = BATCHES * math.ceil(effort)
    draws = max(math.ceil(level.draws / tasks), 2 * len(inputs))
    replicates = int(np.clip(effort * _OUTPUTS / level.draws, 1, 256))
    task = functools.partial(_fill, level, inputs, units, bias, draws, replicates)
    histograms = Histograms.empty(BATCHES, len(inputs))
    for index, part in enumerate(runner.map(task, stream.spawn(tasks), "Sampling features")):
        histograms.batch(index).add(part)
    return histograms


def _fill(
    level: SampledWidth,
    inputs: Array,
    units: Array,
    bias: float,
    draws: int,
    replicates: int,
    stream: np.random.SeedSequence,
) -> Histograms:
    generator, histograms = np.random.default_rng(stream), Histograms.empty(len(inputs))
    laws, by_channel = (
        level.graph.last.op._laws,
        sampled_widths.has_independent_channels(level.graph),
    )
    chunk = _chunk(level, inputs)
    draws += -draws % min(chunk, MOST_SHARING)
    for span in spans(draws, chunk):
        contrasts = np.arange(span.start, span.stop) % len(inputs)
        features = _features(level, inputs[contrasts], generator) / units[contrasts, None]
        sums = level.width if by_channel else 1
        histograms.add_moments(
            contrasts, features.reshape(len(contrasts), -1, sums) * math.sqrt(sums), laws.weights
        )
        outputs = drawn_outputs(features, laws, bias / units[contrasts], replicates, generator)
        histograms.add_outputs(contrasts, outputs)
    return histograms
