"""Samples a family of modules at several widths, for single outputs and for differences at once."""

import contextlib
import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.marginals.contrasts import (
    MARGINAL_QUESTIONS,
    MOST_CONTRASTS,
    Contrasts,
    choose_contrasts,
)
from widelimit._distance.marginals.histograms import MOST_REPLICATES, Histograms, drawn_outputs
from widelimit._finite.families.ladder import choose_ladder, nanoseconds
from widelimit._finite.families.rungs import BUDGET, Ladder, Rung
from widelimit._limit.kernels import distinct_rows
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import NotCoveredError
from widelimit._support.floats import ratio
from widelimit._support.jackknife import BATCHES, replicated_sums
from widelimit._support.parallel import Runner
from widelimit._torch import TorchModel
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.model import CheckedModel

if TYPE_CHECKING:
    from widelimit._torch.running.readout import Source

_MOST_ROWS, _LEAST_ROWS = 64, 8  # In the one batch that every module runs on.
_MOST_VALUES = 2**23  # In its outputs.
_LEAST_CONTRASTS = 12  # For each source.
_OUTPUTS = 4e5  # For the histograms of each width, at effort 1.
_ROUNDINGS = 1000  # A contrast that varies by fewer roundings of its size counts as constant.
NO_VARIANCE = -600.0  # Stands for the logarithm of 0.
_ERASED = 1e-20  # A smaller variance, beside that of the bias, is only the features' rounding.
_CHUNK = 32  # Draws that are entered at once.


class Chosen(NamedTuple):
    """The contrasts of one question at one source."""

    of: str
    source: int
    contrasts: Contrasts
    places: Array  # Each one's position or output, as a fraction of those that there are.


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """What the draws of one width showed of the `Chosen` contrasts, in their `units`."""

    source: "Source"
    histograms: Histograms  # A stack of batches.
    # (batches, 3, contrasts): the count, and the sums of v and v² for a readout, or else u and u².
    powers: Array
    units: Array
    centres: Array
    bias: float  # The deviation of the readout's, unless it cancels.
    varies: Flags

    @classmethod
    def started(cls, source: "Source", of: str, pilot: Array, rounding: float) -> "Sums":
        """The `pilot` is (draws, contrasts, 1 + terms), as `_features` gives them."""
        sizes, features = pilot[..., 0].max(axis=0), pilot[..., 1:]
        centres = np.zeros(len(sizes)) if source.readout else features.mean(axis=(0, 2))
        bias = math.sqrt(source.bias_variance) if of == "outputs" else 0.0
        units = np.hypot(_deviations(features - centres[:, None]), bias)
        varies = units > min(_ROUNDINGS * rounding, 0.02) * sizes
        histograms = Histograms.empty(BATCHES, len(units))
        powers = np.zeros((BATCHES, 3, len(units)))
        return cls(
            source, histograms, powers, np.where(varies, units, np.inf), centres, bias, varies
        )

    def moments(self) -> Array:
        """The replicates of the mean, of the log variance from the weights, and of its spread."""
        counts, first, second = np.moveaxis(replicated_sums(self.powers), 1, 0)
        first, second = first / counts, second / counts
        units, zeros = np.where(self.varies, self.units, 1), np.zeros_like(first)
        if self.source.readout:
            means, variances = zeros, np.where(first > _ERASED, first, 0)
            spreads = np.maximum(ratio(second, variances**2) - 1, 0)
        else:
            means, spreads = first * units + self.centres, zeros
            variances = (second - first**2) * counts / (counts - 1)
        logs = np.log(np.where(variances > 0, variances, 1)) + 2 * np.log(units)
        return np.array([means, np.where(variances > 0, logs, NO_VARIANCE), spreads])

    def add(self, batch: int, values: Array, replicates: int, rng: np.random.Generator) -> None:
        features = (values[..., 1:] - self.centres[:, None]) / self.units[:, None]
        first = np.square(features).sum(axis=2) if self.source.readout else features[..., 0]
        self.powers[batch] += [np.ones_like(first).sum(0), first.sum(0), np.square(first).sum(0)]
        numbers, part = (
            np.tile(np.arange(len(self.units)), len(values)),
            self.histograms.batch(batch),
        )
        features = features.reshape(len(numbers), -1)
        if readout := self.source.readout:
            part.add_moments(numbers, features[..., None], readout.laws.weights)
            biases = self.bias / self.units[numbers]
            features = drawn_outputs(features, readout.laws, biases, replicates, rng)
        part.add_outputs(numbers, features)


class Survey(NamedTuple):
    ladder: Ladder
    chosen: list[Chosen]
    sums: list[list[Sums]]  # For each of the `chosen`, at each width.
    rows: int  # In the batch.

    def has_rounded_away(self, of: str) -> bool:
        """Whether some contrast that seems constant might vary in float64."""
        parts = (sums for each, sums in zip(self.chosen, self.sums, strict=True) if each.of == of)
        pairs = (pair for sums in parts for pair in zip(self.ladder.rungs, sums, strict=True))
        return any(rung.single and not each.varies.all() for rung, each in pairs)


def survey(
    model: TorchModel, x: Inputs, effort: float, seed: int, runner: Runner, may_round: bool = True
) -> Survey:
    """A costly module `may_round` to single precision."""
    generator = np.random.default_rng(seed)
    checked = _on_one_batch(model, x, generator)
    ladder = choose_ladder(checked, effort, may_round=may_round)
    sources = ladder.rungs[0].sources
    if len({tuple(bool(each.readout) for each in rung.sources) for rung in ladder.rungs}) > 1:
        raise NotCoveredError("The model's last layers change with its width. They must not.")
    batch, chosen = checked.x.astype(float), []
    most = max(MOST_CONTRASTS // len(sources), _LEAST_CONTRASTS)
    distinct = np.unique(distinct_rows(batch)[1], return_index=True)[1]
    for of, (number, source) in itertools.product(MARGINAL_QUESTIONS, enumerate(sources)):
        if of == "outputs" or len(distinct) > 1:
            rows = np.arange(len(batch)) if of == "outputs" else distinct
            contrasts = choose_contrasts(of, batch, rows, most, generator)
            if len(batch) < len(x):
                contrasts = contrasts.among(math.comb(len(x), contrasts.rows.shape[1]))
            chosen.append(Chosen(of, number, *_at_places(contrasts, source, most, generator)))
    sums = [_sampled(rung, chosen, effort, seed, runner) for rung in ladder.rungs]
    return Survey(ladder, chosen, [list(each) for each in zip(*sums, strict=True)], len(batch))


def _on_one_batch(model: TorchModel, x: Inputs, generator: np.random.Generator) -> CheckedModel:
    """Fewer rows leave time for more modules, but they would change what BatchNorm computes."""
    order = generator.permutation(len(x))
    checked = CheckedModel(model, x[np.sort(order[:_MOST_ROWS])])
    rows = min(len(checked.x), max(_MOST_VALUES // checked.outputs, 2))
    if rows > _LEAST_ROWS:
        with checked.example() as module:
            kind = import_torch().nn.modules.batchnorm._BatchNorm
            couples_rows = any(isinstance(each, kind) for each in module.modules())
        building, running = nanoseconds(checked)
        if not couples_rows and BUDGET.affordable(building + running) < BUDGET.most:
            rows = min(rows, max(int(rows * building / (running or 1)), _LEAST_ROWS))
    return checked if rows == len(checked.x) else CheckedModel(model, x[np.sort(order[:rows])])


def _at_places(
    contrasts: Contrasts, source: "Source", most: int, generator: np.random.Generator
) -> tuple[Contrasts, Array]:
    """Each contrast at as many of the source's places as fit, with all places equally often."""
    count, available = len(contrasts.rows), len(source.places)
    repeats = min(max(most // count, 1), available)
    if repeats == available:
        places = np.repeat(np.arange(available), count)
    else:
        places = np.resize(generator.permutation(available), repeats * count)
    order = np.argsort(places, kind="stable")  # Neighbours must be alike, to show their spread.
    rows, counts = np.tile(contrasts.rows, (repeats, 1)), np.tile(contrasts.counts, repeats)
    counts = counts / np.bincount(places, counts)[places]
    spread = Contrasts(rows[order], counts[order]).among(round(contrasts.counts.sum()) * available)
    return spread, (places[order] + 0.5) / available


def _sampled(
    rung: Rung, chosen: list[Chosen], effort: float, seed: int, runner: Runner
) -> list[Sums]:
    sources, generator = rung.sources, np.random.default_rng([seed, rung.width, 1])
    entries = []
    for each in chosen:
        places = sources[each.source].places
        at = places[(each.places * len(places)).astype(int)]
        entries.append((each.source, each.contrasts.rows, at[:, None]))
    replicates = int(np.clip(effort * _OUTPUTS / rung.draws / MOST_CONTRASTS, 1, MOST_REPLICATES))
    read = functools.partial(_features, sources, entries)
    with contextlib.closing(rung.measure(read, seed, runner)) as drawn:
        pilot, in_batch = list(itertools.islice(drawn, _CHUNK)), rung.draws // BATCHES
        sums = [
            Sums.started(sources[each.source], each.of, np.array(values), rung.rounding)
            for each, values in zip(chosen, zip(*pilot, strict=True), strict=True)
        ]
        draws = itertools.chain(pilot, drawn)
        for batch, done in itertools.product(range(BATCHES), range(0, in_batch, _CHUNK)):
            chunk = itertools.islice(draws, min(_CHUNK, in_batch - done))
            for part, values in zip(sums, zip(*chunk, strict=True), strict=True):
                part.add(batch, np.array(values), replicates, generator)
        next(draws, None)  # This ends the progress bar.
    return sums


def _features(
    sources: "list[Source]",
    entries: list[tuple[int, NDArray[np.intp], NDArray[np.intp]]],
    module: Module,
    x: Inputs,
) -> list[Array]:
    """For each contrast the size of its first row's features, and then its own features."""
    from widelimit._torch.running.readout import read  # It imports PyTorch.

    values, found = read(sources, module, x), []
    for source, rows, places in entries:
        readout = sources[source].readout
        picked = values[source][rows, places].cpu().double().numpy()
        calls.require_finite(picked, "outputs")
        picked = picked * (readout.weight_deviation if readout else 1.0)
        own = picked[:, 0] - picked[:, 1] if rows.shape[1] == 2 else picked[:, 0]
        found.append(np.column_stack([np.abs(picked[:, 0]).max(axis=1), own]))
    return found


def _deviations(features: Array) -> Array:
    """The root mean square length over draws, of features (draws, contrasts, terms)."""
    return np.hypot.reduce(features, axis=(0, 2), initial=0.0) / math.sqrt(len(features))
