"""The one step that stands for all layers with positions: its tables, and its tiles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit._activations.homogeneous import Homogeneous
from widelimit._activations.rows import row_form
from widelimit._activations.tile import NO_TANGENT, Tile
from widelimit._graph import Graph
from widelimit._kernels.diagonal import STAND_IN, Diagonal, DiagonalPass, Wide
from widelimit._kernels.offsets.geometry import Indices
from widelimit._kernels.offsets.loops import Side, Stage, run_stage, workspace
from widelimit._kernels.other_laws import NearlyGaussian
from widelimit._kernels.rule import Step, Tables
from widelimit._kernels.rules.activation import Activate
from widelimit._kernels.rules.affine import Affine
from widelimit._kernels.rules.merge import AddKernels
from widelimit._kernels.rules.norm import Normalise
from widelimit._kernels.rules.spatial import PatchMean, Pool, Window
from widelimit._kernels.source import Source
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.ratios import ratio

_ROW = 256  # Entries. Shorter rows pay more for starting loops, and longer ones leave the cache.
_POOLED_ENTRIES = 2**21  # Between two stages, unless one pair needs more.
_ENTRIES_AT_ONCE = 2**27  # Then Python gets control back, and can see Ctrl-C.
_TILE_WORK = 2**31  # Entries written, which take about a second.
_BLOCK_ENTRIES = 2**20
_FAINTEST = 1e-145  # Of a deviation over its image's unit. Below it, covariances underflow.


@dataclasses.dataclass(frozen=True)
class _Scaled:
    """A step's diagonal, and the number for each image by which its slabs are divided."""

    moments: Wide
    unit: Wide

    @classmethod
    def rounded(cls, moments: Wide) -> "_Scaled":
        """With powers of two as units, so that a change of unit rounds nothing."""
        return cls(moments, _power_of_two(moments[0]))

    @property
    def deviation(self) -> Wide:
        return ratio(np.sqrt(self.moments[0]), self.unit)


def _power_of_two(variance: Wide) -> Wide:
    """Near each image's largest deviation, and 0 for a blank one."""
    largest = variance.max(axis=0)
    return np.ldexp(np.sign(largest), np.frexp(largest)[1] // 2)


@dataclasses.dataclass(frozen=True, eq=False)
class ByOffsets(Source):
    """Its tables are each stage's `Side`, and last the factors that give correlations."""

    parts: tuple[tuple[Step, ...], ...]  # Each stage's steps, from the last of the one before.
    stages: tuple[Stage, ...]

    @functools.cached_property
    def work_per_pair(self) -> int:
        """The entries that all instructions write."""
        return sum(map(_work, self.stages))

    @property
    def entries_per_pair(self) -> int:
        return max(math.prod(stage.pooled) for stage in self.stages)

    @property
    def lanes(self) -> int:
        """A multiple of a vector register's four numbers, unless memory forbids it."""
        wanted = max(4, _ROW // self.stages[0].width // 4 * 4)
        return max(1, min(wanted, _POOLED_ENTRIES // self.entries_per_pair))

    @property
    def largest_block(self) -> int:
        tables = sum(int(stage.instructions["fields"] @ stage.instructions["size"]) for stage in self.stages)
        by_memory = _BLOCK_ENTRIES // max(tables, self.entries_per_pair)
        return max(1, min(by_memory, math.isqrt(_TILE_WORK // self.work_per_pair)))

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        moments, _ = super().update_diagonal(state)
        state.watch_range(moments, self.parts[0][0].rule.where)
        channels = self.shape[-1]
        unit = _power_of_two(moments[0] * channels)
        first = _Scaled(moments, unit / np.sqrt(np.longdouble(channels)))
        fields = list(ratio(state.x.reshape(len(state.x), -1, channels).T, unit))
        images, tables = np.arange(len(state.x)), []
        own = _Pairs(self, images, images)
        for steps, stage, following in itertools.zip_longest(self.parts, self.stages, self.stages[1:]):
            last, side = _stage_tables(state, steps, stage, first, fields)
            tables += side
            window = steps[-1].rule
            if isinstance(window, Pool):  # Its variances need each image paired with itself.
                own.advance(stage, side, side)
                moments = np.maximum(own.sums(_diagonal_slots(stage, following)), 0) / window.divisor
                if state.has_stand_ins:  # Slabs leave them out.
                    moments[0] += STAND_IN * moments[1] * (moments[0] == 0)
                moments = moments * last.unit**2
            else:
                moments = window.update_diagonal(state, Diagonal(last.moments))[0]
            state.watch_range(moments, window.where)
            first = _Scaled.rounded(moments)
            factor = last.unit / np.sqrt(np.longdouble(window.divisor))
            fields = [np.broadcast_to(ratio(factor, first.unit), moments[0].shape)]
        return moments, (*tables, ratio(factor, np.sqrt(moments[0]))[0].astype(float))

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        factors, factors2 = left[-1], right[-1]
        wanted = np.ones((len(factors), len(factors2)), bool)
        rows, columns = np.nonzero(np.triu(wanted, 1) if left is right else wanted)
        kernels = np.zeros((1 + self.tangent, 1, *wanted.shape))
        at_once = min(_POOLED_ENTRIES // self.entries_per_pair, _ENTRIES_AT_ONCE // self.work_per_pair)
        for span in spans(len(rows), max(1, at_once // self.lanes) * self.lanes):
            i, j = rows[span], columns[span]
            pairs = _Pairs(self, i, j)
            for index, stage in enumerate(self.stages):
                pairs.advance(stage, *(Side(*side[2 * index :][:2]) for side in (left, right)))
            kernels[:, 0, i, j] = pairs.sums([0])[:, 0] * factors[i] * factors2[j]
        return Tile.from_correlation(kernels[0], kernels[1] if self.tangent else NO_TANGENT)


class _Pairs:
    """Pairs of images on their way through the stages, in groups that fill a slab's lanes."""

    def __init__(self, rule: ByOffsets, left: Indices, right: Indices) -> None:
        self.count, groups = len(left), math.ceil(len(left) / rule.lanes)
        shape = groups, min(rule.lanes, 4 * math.ceil(self.count / groups / 4))  # Spare lanes repeat pairs.
        self.images = np.stack([np.resize(each, shape) for each in (left, right)])
        self.pooled = np.empty((groups, 1 + rule.tangent, 0))

    def advance(self, stage: Stage, left: Side, right: Side) -> None:
        loaded, lanes = self.pooled, self.images.shape[2]
        self.pooled = np.zeros((*loaded.shape[:2], math.prod(stage.pooled) * lanes))
        offsets, memory = stage.columns.bounds.shape[1], workspace(stage, left, loaded.shape[1], lanes)
        for span in spans(offsets, max(1, _ENTRIES_AT_ONCE * offsets // _work(stage) // self.count)):
            checkpoint()
            run_stage(stage, (left, right), self.images, (span.start, span.stop), loaded, self.pooled, memory)

    def sums(self, slots: Any) -> Array:
        """(kinds, slots, pairs)"""
        groups, kinds, _ = self.pooled.shape
        chosen = self.pooled.reshape(groups, kinds, -1, self.images.shape[2])[:, :, slots]
        return np.moveaxis(chosen, 0, 2).reshape(kinds, len(slots), -1)[..., : self.count]


def _work(stage: Stage) -> int:
    offsets = stage.rows.bounds.shape[1] * stage.columns.bounds.shape[1]
    return offsets * int(stage.instructions["size"].sum())


def _diagonal_slots(stage: Stage, following: Stage | None) -> Indices:
    """Where `stage` leaves each new position's sum with itself: where offset 0 is read next."""
    if following is None:
        return np.zeros(1, np.intp)
    rows, columns = (
        np.concatenate(
            [
                others[run["first"]] + np.arange(run["length"])
                for run in runs[bounds[0, 0, 0] :][: bounds[0, 0, 1]]
            ]
        )
        for bounds, runs, others in (following.rows, following.columns)
    )
    return np.add.outer(rows * stage.pooled[1], columns).ravel()


def _stage_tables(
    state: DiagonalPass, steps: Sequence[Step], stage: Stage, first: _Scaled, fields: list[Any]
) -> tuple[_Scaled, Side]:
    """Takes the diagonal up to the stage's last window. `fields` are those of its first step."""
    factors: list[Wide] = []
    counts = dict(stage.instructions[["step", "fields"]].tolist())

    def apply(place: int, *inputs: _Scaled) -> _Scaled:
        rule, old = steps[place].rule, inputs[0]
        if place == len(steps) - 1:
            return old
        moments, tables = rule.update_diagonal(state, *(Diagonal(each.moments) for each in inputs))
        state.watch_range(moments, rule.where)
        new = _Scaled.rounded(moments)
        match rule.affine if isinstance(rule, NearlyGaussian) else rule:
            case PatchMean(divisor=divisor):
                unit = old.unit / np.sqrt(np.longdouble(divisor))
                return _Scaled(moments, unit * np.sign(new.unit))
            case Affine(weight_variance=w, bias_variance=b, gains=gains):
                roots = np.sqrt(np.array([w, b, *gains], np.longdouble)).reshape(2, 2)
                for weights, biases in roots[: len(moments)]:
                    factors.extend(ratio(each, new.unit) for each in (weights * old.unit, biases))
            case AddKernels(weights=shares):
                for share, each in zip(shares, inputs, strict=True):
                    factors.append(ratio(math.sqrt(share) * each.unit, new.unit))
            case Normalise():
                fields.append(new.deviation * _inverse(old.deviation))
            case Activate(activation=Homogeneous(symmetric_lipschitz=gain)):
                at_zero, at_kink = _zeros(tables)
                deviation = old.deviation * (old.deviation > _FAINTEST) * (1 - at_zero)
                fields.extend(np.broadcast_arrays(deviation, at_kink)[: counts[place]])
                return _Scaled(moments, old.unit * gain)
            case Activate():
                fields.extend(_activation_fields(rule, tables, old, new))
            case _:
                return old
        return new

    last = Graph(tuple(steps)).walk(first, apply)
    return last, Side(np.concatenate(fields).astype(float, order="C"), np.array(factors, float).reshape(-1, len(first.unit)))


def _inverse(deviation: Wide) -> Wide:
    return ratio(1.0, deviation * (deviation > _FAINTEST))


def _activation_fields(rule: Activate, tables: Tables, old: _Scaled, new: _Scaled) -> list[Any]:
    form = row_form(rule.activation)
    assert form is not None
    factor, own = form.fields(tables[0])
    inverse, factor = _inverse(old.deviation), factor * new.deviation
    at_zero, at_kink = _zeros(tables)
    for_tangent = [inverse * factor * at_kink] * (len(old.moments) - 1)
    return [inverse * (1 - at_zero), factor, *for_tangent, *own]


def _zeros(tables: Tables) -> Any:
    """The points that are exactly 0, and so independent of all others, and their slopes' factors."""
    return tables[1].swapaxes(0, 1) if len(tables) > 1 else (0.0, 1.0)
