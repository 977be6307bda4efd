"""The one step that stands for all layers with positions."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from widelimit._limit.kernels.diagonal import STAND_IN, Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.offsets.geometry import Indices, Runs
from widelimit._limit.kernels.offsets.loops import run_stage
from widelimit._limit.kernels.offsets.stage import Side, Stage, workspace
from widelimit._limit.kernels.offsets.tables import Scaled, input_fields, stage_tables
from widelimit._limit.kernels.rule import Step, Tables
from widelimit._limit.kernels.rules.spatial import Pool
from widelimit._limit.kernels.source import Source
from widelimit._networks.activations.tile import NO_TANGENT, Tile
from widelimit._support.checks import Array, Flags
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, spans

_ROW = 512  # Entries. Shorter rows pay more for starting loops, and longer ones leave the cache.
_VECTOR = 4  # The numbers in a vector register. Lanes come in multiples of it.
_HELD = 2**21  # Entries between two stages, or in a block's tables, unless one image needs more.
# Work is counted in entries written, of which a core does about 10⁹ a second.
_LEAST_TILE_WORK = 2**24
_MOST_TILE_WORK = 2**31
_WORK_AT_ONCE = 2**27  # Then Python gets control back, and can see Ctrl-C.


@dataclasses.dataclass(frozen=True, eq=False)
class ByOffsets(Source):
    """Its tables are the arrays of each stage's `Side`, and last one over each final deviation."""

    parts: tuple[tuple[Step, ...], ...]  # Each stage's steps, from the last of the one before.
    stages: tuple[Stage, ...]

    @functools.cached_property
    def work_per_pair(self) -> int:
        return sum(map(_work, self.stages))

    @property
    def entries_per_pair(self) -> int:
        return max(math.prod(stage.pooled) for stage in self.stages)

    @functools.cached_property
    def _images_held(self) -> int:
        fields = sum(s.instructions["fields"] @ s.instructions["size"] for s in self.stages)
        return max(1, _HELD // max(int(fields), self.entries_per_pair))

    @property
    def lanes(self) -> int:
        return min(_VECTOR * max(1, _ROW // self.stages[0].width // _VECTOR), self._images_held)

    @property
    def smallest_block(self) -> int:
        return max(min(self.lanes, 2 * _VECTOR), math.isqrt(_LEAST_TILE_WORK // self.work_per_pair))

    @property
    def largest_block(self) -> int:
        side = math.isqrt(_MOST_TILE_WORK // self.work_per_pair)
        return min(_VECTOR * max(1, round(side / _VECTOR)), self._images_held)

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        moments, _ = super().update_diagonal(state)
        state.watch_range(moments, self.parts[0][0].rule.where)
        first, fields = input_fields(state.x, moments)
        images = np.arange(len(state.x))
        tables: list[Array] = []
        own = _ImagePairs(self, images, images)
        stages = itertools.zip_longest(self.parts, self.stages, self.stages[1:])
        for steps, stage, following in stages:
            last, side = stage_tables(state, steps, stage, first, fields)
            tables += side
            window = steps[-1].rule
            if isinstance(window, Pool):  # Its variances need each image paired with itself.
                own.advance(stage, side, side)
                sums = np.maximum(own.sums(_diagonal_slots(stage, following)), 0)
                if state.has_stand_ins:  # Slabs leave them out.
                    sums[0] += STAND_IN * sums[1] * (sums[0] == 0)
                moments = sums / window.divisor * last.unit**2
            else:
                moments, _ = window.update_diagonal(state, Diagonal(last.moments))
            state.watch_range(moments, window.where)
            first, unit = Scaled.of(moments), last.unit / np.sqrt(np.longdouble(window.divisor))
            fields = [np.broadcast_to(ratio(unit, first.unit), moments[0].shape)]
        return moments, (*tables, ratio(unit, np.sqrt(moments[0]))[0].astype(float))

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        inverse, inverse2 = left[-1], right[-1]
        wanted = np.ones((len(inverse), len(inverse2)), bool)
        rows, columns = _in_strips(np.triu(wanted, 1) if left is right else wanted, self.lanes)
        kernels = np.zeros((1 + self.tangent, 1, *wanted.shape))
        at_once = min(_HELD // self.entries_per_pair, _WORK_AT_ONCE // self.work_per_pair)
        for span in spans(len(rows), max(1, at_once // self.lanes) * self.lanes):
            i, j = rows[span], columns[span]
            pairs = _ImagePairs(self, i, j)
            for index, stage in enumerate(self.stages):
                pairs.advance(stage, *(Side(*side[2 * index :][:2]) for side in (left, right)))
            kernels[:, 0, i, j] = pairs.sums([0])[:, 0] * inverse[i] * inverse2[j]
        return Tile.from_correlation(kernels[0], kernels[1] if self.tangent else NO_TANGENT)


class _ImagePairs:
    """Pairs of images on their way through the stages, in groups that fill a slab's lanes."""

    def __init__(self, rule: ByOffsets, left: Indices, right: Indices) -> None:
        self.count, groups = len(left), math.ceil(len(left) / rule.lanes)
        self.lanes = min(rule.lanes, _VECTOR * math.ceil(self.count / groups / _VECTOR))
        # Spare lanes repeat the first pairs.
        self.images = np.stack([np.resize(each, (groups, self.lanes)) for each in (left, right)])
        self.pooled = np.empty((groups, 1 + rule.tangent, 0))

    def advance(self, stage: Stage, left: Side, right: Side) -> None:
        loaded, (groups, kinds, _) = self.pooled, self.pooled.shape
        self.pooled = np.zeros((groups, kinds, math.prod(stage.pooled) * self.lanes))
        arrays = loaded, self.pooled, workspace(stage, left, kinds, self.lanes)
        offsets = stage.columns.bounds.shape[1]
        for span in spans(offsets, max(1, _WORK_AT_ONCE * offsets // _work(stage) // self.count)):
            checkpoint()
            run_stage(stage, (left, right), self.images, (span.start, span.stop), *arrays)

    def sums(self, slots: Indices | list[int]) -> Array:
        """What the last stage has left in these slots, as (kinds, slots, pairs)."""
        groups, kinds, _ = self.pooled.shape
        chosen = self.pooled.reshape(groups, kinds, -1, self.lanes)[:, :, slots]
        return np.moveaxis(chosen, 0, 2).reshape(kinds, len(slots), -1)[..., : self.count]


def _in_strips(wanted: Flags, lanes: int) -> tuple[Indices, Indices]:
    """The marked rows and columns, in an order that lets groups keep their right images' fields.

    It goes down each strip of `lanes` columns, and leaves the rows that do not fill one till last.
    """
    rest, rows, columns = wanted.copy(), [], []
    for start in range(0, wanted.shape[1] - lanes + 1, lanes):
        (full,) = np.nonzero(wanted[:, start : start + lanes].all(axis=1))
        rest[full, start : start + lanes] = False
        rows.append(np.repeat(full, lanes))
        columns.append(np.tile(np.arange(start, start + lanes), len(full)))
    last_rows, last_columns = np.nonzero(rest)
    return np.concatenate([*rows, last_rows]), np.concatenate([*columns, last_columns])


def _work(stage: Stage) -> int:
    return stage.offsets * int(stage.instructions["size"].sum())


def _diagonal_slots(stage: Stage, following: Stage | None) -> Indices:
    """Each new position's sum with itself lies where the `following` stage loads offset 0 from."""

    def loaded(axis: Runs) -> Indices:
        first, count = axis.bounds[0, 0]
        runs = axis.runs[first:][:count]
        return np.concatenate(
            [axis.others[run["first"]] + np.arange(run["length"]) for run in runs]
        )

    if following is None:
        return np.zeros(1, np.intp)
    return np.add.outer(loaded(following.rows) * stage.pooled[1], loaded(following.columns)).ravel()
