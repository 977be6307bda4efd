"""The one step that stands for all layers with positions.

What its slabs need to know of each image comes from the layers' own rules for the diagonal.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide, without_residue
from widelimit._limit.kernels.offsets.geometry import Indices
from widelimit._limit.kernels.offsets.loops import run_stage
from widelimit._limit.kernels.offsets.stage import Side, Stage, workspace
from widelimit._limit.kernels.rule import Step, Tables
from widelimit._limit.kernels.rules.activation import Activate, exact_zeros
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.pointwise import Normalise
from widelimit._limit.kernels.rules.spatial import PatchMean, Pool
from widelimit._limit.kernels.rules.sums import AddKernels
from widelimit._limit.kernels.source import Source
from widelimit._networks.activations.homogeneous import Homogeneous
from widelimit._networks.activations.rows import row_form
from widelimit._networks.activations.tile import NO_TANGENT, Tile
from widelimit._networks.graph import Graph
from widelimit._support.checks import Array, Flags
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, spans

_ROW = 512  # Entries. Shorter rows pay more for starting loops, and longer ones leave the cache.
_CACHED = 2**17  # Entries of both images' fields that stay in a core's second cache.
_VECTOR = 4  # The numbers in a vector register. Lanes come in multiples of it.
_HELD = 2**21  # Entries between two stages, or in a block's tables, unless one image needs more.
# Work is counted in entries written, of which a core does about 10⁹ a second.
_LEAST_TILE_WORK = 2**24
_MOST_TILE_WORK = 2**31
_WORK_AT_ONCE = 2**27  # Then Python gets control back, and can see Ctrl-C.

_FAINTEST = 1e-145  # Of a deviation over its image's unit. Below it, covariances lose digits.


@dataclasses.dataclass(frozen=True, eq=False)
class ByOffsets(Source):
    """Its tables are the arrays of each stage's `Side`, and last one over each final deviation."""

    parts: tuple[tuple[Step, ...], ...]  # Each stage's steps, from the last of the one before.
    stages: tuple[Stage, ...]
    inputs_axis = -1

    @functools.cached_property
    def work_per_pair(self) -> int:
        return sum(map(_work, self.stages))

    @property
    def entries_per_pair(self) -> int:
        return max(math.prod(stage.pooled) for stage in self.stages)

    @functools.cached_property
    def _images_held(self) -> int:
        return max(1, _HELD // max(sum(map(_fields, self.stages)), self.entries_per_pair))

    @property
    def lanes(self) -> int:
        first = self.stages[0]
        # With one offset, no field is read twice. Under two vectors, the loops are too short.
        cached = max(_CACHED // (2 * _fields(first)), 2 * _VECTOR) if first.offsets > 1 else _ROW
        wanted = min(_ROW // first.width, cached)
        return min(_VECTOR * max(1, wanted // _VECTOR), self._images_held)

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
        first, fields = _input_fields(state.x, moments)
        images = np.arange(len(state.x))
        tables: list[Array] = []
        # Lanes round by their neighbours, so a block's must not depend on the other blocks.
        own = [_ImagePairs(self, images[rows], images[rows]) for rows in state.blocks]
        for steps, stage in zip(self.parts, self.stages, strict=True):
            last, side = _stage_tables(state, steps, stage, first, fields)
            tables += side
            window = steps[-1].rule
            unit = last.unit / np.sqrt(np.longdouble(window.divisor))
            if isinstance(window, Pool):  # Its variances need each image paired with itself.
                for pairs in own:
                    pairs.advance(stage, side, side)
                sums = np.concatenate([pairs.sums(stage.diagonal) for pairs in own], axis=-1)
                deviations = np.sqrt(ratio(last.moments, last.unit**2).astype(float))
                sums = without_residue(sums, window.sum_points(deviations), window.terms)
                kept = sums > 0
                state.add_stand_ins(sums, window.where)  # Slabs leave them out.
                moments = sums / window.divisor * last.unit**2
                first = _Scaled.of(moments)
                fields = list(kept * ratio(unit, first.unit))  # One for each kernel.
            else:  # Only the last stage can end otherwise.
                moments, _ = window.update_diagonal(state, Diagonal(last.moments))
            state.watch_range(moments, window.where)
        return moments, (*tables, ratio(unit, np.sqrt(moments[0]))[0].astype(float))

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        inverse, inverse2 = left[-1], right[-1]
        wanted = np.ones((len(inverse), len(inverse2)), bool)
        rows, columns = _in_strips(np.triu(wanted, 1) if left is right else wanted, self.lanes)
        kernels = np.zeros((1 + self.tangent, 1, *wanted.shape))
        at_once = min(_HELD // self.entries_per_pair, _WORK_AT_ONCE // self.work_per_pair)
        whole = len(rows) // self.lanes * self.lanes  # The rest take fewer lanes.
        rest = [slice(whole, None)] if whole < len(rows) else []
        for span in spans(whole, max(1, at_once // self.lanes) * self.lanes) + rest:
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


def _fields(stage: Stage) -> int:
    return int(stage.instructions["fields"] @ stage.instructions["size"])


def _work(stage: Stage) -> int:
    return stage.offsets * int(stage.instructions["size"].sum())


class _Scaled(NamedTuple):
    """A step's diagonal, and each image's unit. A slab is divided by the units of both images."""

    moments: Wide
    unit: Wide

    @classmethod
    def of(cls, moments: Wide) -> "_Scaled":
        """Units near the largest deviations. As powers of two, they change without rounding."""
        largest = moments[0].max(axis=0)
        return cls(moments, np.ldexp(np.sign(largest), np.frexp(largest)[1] // 2))

    @property
    def deviation(self) -> Wide:
        deviation = ratio(np.sqrt(self.moments[0]), self.unit)
        return deviation * (deviation > _FAINTEST)


def _input_fields(x: Array, moments: Wide) -> tuple[_Scaled, list[Wide]]:
    """One field for each channel, whose products add up to the first slab."""
    channels = x.shape[-1]
    unit = _Scaled.of(moments * channels).unit
    fields = ratio(x.reshape(len(x), -1, channels).T, unit)
    return _Scaled(moments, unit / np.sqrt(np.longdouble(channels))), list(fields)


def _stage_tables(
    state: DiagonalPass, steps: Sequence[Step], stage: Stage, first: _Scaled, fields: list[Wide]
) -> tuple[_Scaled, Side]:
    """Takes the diagonal up to the stage's last window. `fields` are those of its first step."""
    fields = fields.copy()
    factors = [np.ones_like(first.unit), np.zeros_like(first.unit)]  # See `_with_rectifiers`.
    field_counts = dict(stage.instructions[["step", "fields"]].tolist())

    def apply(place: int, *inputs: _Scaled) -> _Scaled:
        rule, old = steps[place].rule, inputs[0]
        if place == len(steps) - 1:
            return old
        moments, tables = rule.update_diagonal(state, *(Diagonal(each.moments) for each in inputs))
        state.watch_range(moments, rule.where)
        new = _Scaled.of(moments)
        match rule:
            case PatchMean(divisor=divisor):  # Slabs take the sum, and the unit makes it a mean.
                root = np.sqrt(np.max(divisor), dtype=np.longdouble)
                return _Scaled(moments, np.sign(new.unit) * old.unit / root)
            case AffineMap(weight_variance=w, bias_variance=b, gains=gains):
                roots = np.sqrt(np.array([(w, b), gains], np.longdouble))
                for weights, biases in roots[: len(moments)]:
                    factors.extend(ratio(each, new.unit) for each in (weights * old.unit, biases))
            case AddKernels(weights=shares):
                for share, each in zip(shares, inputs, strict=True):
                    factors.append(ratio(math.sqrt(share) * each.unit, new.unit))
            case Normalise():
                fields.append(ratio(new.deviation, old.deviation))
            case Activate(activation=Homogeneous(symmetric_lipschitz=gain)):
                at_zero, at_kink = exact_zeros(tables)
                fields.append(deviation := old.deviation * (1 - at_zero))
                if field_counts[place] > 1:
                    second = at_kink if len(moments) > 1 else ratio(1.0, deviation)
                    fields.append(np.broadcast_to(second, deviation.shape))
                return _Scaled(moments, old.unit * gain)
            case Activate():
                fields.extend(_activation_fields(state, rule, tables, old, new))
            case _:
                return old
        return new

    last = Graph(tuple(steps)).walk(first, apply)
    stacked = np.concatenate(fields).astype(float, order="C")
    return last, Side(stacked, np.array(factors, float).reshape(-1, len(first.unit)))


def _activation_fields(
    state: DiagonalPass, rule: Activate, tables: Tables, old: _Scaled, new: _Scaled
) -> list[Any]:
    form = row_form(rule.activation)
    assert form is not None
    factor, own = form.fields(tables[0])
    inverse, factor = ratio(1.0, old.deviation), factor * new.deviation
    at_zero, at_kink = exact_zeros(tables)
    for_tangent = [inverse * factor * at_kink] * (len(old.moments) - 1)
    # A slab must hold exact zeros at blank points, but GELU would give their stand-ins a mean.
    blank = state.is_blank(rule, old.moments[0]) & (rule.activation(np.zeros(1)) == 0)
    return [inverse * (1 - at_zero), factor * ~blank, *for_tangent, *own]
