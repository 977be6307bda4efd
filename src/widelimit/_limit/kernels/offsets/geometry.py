"""Which positions pair at each offset, and which entries of a slab each window reads.

All of it factorises over the axes. An offset is measured in the stage's first positions, and modulo
their number, so that every slab is as large as the image. It is indexed by the left position.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._limit.kernels.rule import Step
from widelimit._limit.kernels.rules.spatial import Pool, Window
from widelimit._networks.windows import PADDED, Taps
from widelimit._support.errors import NotCoveredError

Indices: TypeAlias = NDArray[np.intp]
_LARGEST_TABLE = 2**21  # Entries, for one axis of one step.
_ALL_TABLES = 2**24  # The same for all steps of a stage.


class Links(NamedTuple):
    """One step's slabs, along one axis. `PADDED` marks what is missing."""

    partners: Indices  # (offsets, positions): the right image's position.
    others: Indices  # (offsets, positions, ·): the entries that a window reads or a pooling feeds.
    reach: int  # The number of entries that `others` can name.


# Consecutive positions, along which the partner and each of the `count` others rise by one too.
RUN = np.dtype([(name, np.intp) for name in ("position", "length", "partner", "first", "count")])


class Runs(NamedTuple):
    """The `Links` of a stage, in the form that compiled loops read."""

    bounds: Indices  # (steps, offsets, 2): the first of its `runs`, and how many.
    runs: NDArray[np.void]
    others: Indices  # Those of a run start at its `first`.


def axis_links(stages: Sequence[Sequence[Step]], lengths: Sequence[int], axis: int) -> list:
    """For each stage and step, its `Links`. `lengths` are those of the stages' first slabs.

    It works back from the one entry that is left at the end, so offsets that cannot reach that
    entry are never computed. Without pooling, that is all of them but 0.
    """
    found: list[list[Links]] = []
    wanted = np.zeros((1, 1), np.intp)
    for steps, length in zip(stages[::-1], lengths[::-1], strict=True):
        links = _stage_links(steps, length, axis, wanted)
        wanted = links[0].partners
        if found:  # The next stage starts by reading what this one has pooled.
            following = found[0][0].partners
            found[0][0] = Links(following, _slots(following)[..., None], links[-1].reach)
        found.insert(0, links)
    return found


def _slots(partners: Indices) -> Indices:
    """Where each entry is kept between two stages."""
    exists = partners != PADDED
    return np.where(exists, exists.cumsum().reshape(exists.shape) - 1, PADDED)


def _stage_links(steps: Sequence[Step], length: int, axis: int, wanted: Indices) -> list[Links]:
    grids = [(1, length)]  # Of each step but the last: the spacing of its positions, and how many.
    for rule, inputs in steps[1:-1]:
        spacing, length = grids[inputs[0]]
        _require(all(grids[each] == (spacing, length) for each in inputs))
        if isinstance(rule, Window):
            spacing, length = spacing * rule.stride[axis], len(rule.taps[axis])
        grids.append((spacing, length))
    modulus = max(spacing * length for spacing, length in grids)
    _require(modulus <= _LARGEST_TABLE)

    spacing, length = grids[steps[-1].inputs[0]]
    left, right, slots = _pooled_pairs(steps[-1].rule, axis, wanted)
    shifts = spacing * (right - left) % modulus
    offsets, offset = np.unique(np.append(shifts, 0), return_inverse=True)
    _require(len(offsets) * max(length for _, length in grids) <= _LARGEST_TABLE)
    tables: dict[tuple, Links] = {}  # Equal layers share theirs, which can take tens of megabytes.

    def shared(key: tuple, build: Callable[..., Links], *arguments: Any) -> Links:
        if key not in tables:
            tables[key] = build(*arguments)
            held = sum(max(each.partners.size, each.others.size) for each in tables.values())
            _require(held <= _ALL_TABLES)
        return tables[key]

    def pointwise(spacing: int, length: int) -> Links:
        shifted = (spacing * np.arange(length) + offsets[:, None]) % modulus
        right, between = np.divmod(shifted, spacing)
        partners = np.where((between == 0) & (right < length), right, PADDED)
        return Links(partners, np.empty((*partners.shape, 0), np.intp), 1)

    links = [shared(grid, pointwise, *grid) for grid in grids]
    for place, (rule, inputs) in enumerate(steps[1:-1], 1):
        if isinstance(rule, Window):
            taps, (source,) = rule.taps[axis], inputs
            key = grids[place], grids[source], taps.tobytes()
            links[place] = shared(key, _reading, links[place], taps, links[source])
    partners = tables[spacing, length].partners
    feeds = _grouped(offset[:-1] * length + left, slots, partners.size)
    return [*links, Links(partners, feeds.reshape(*partners.shape, -1), (wanted != PADDED).sum())]


def _pooled_pairs(window: Window, axis: int, wanted: Indices) -> tuple[Indices, Indices, Indices]:
    """Each term of the `wanted` sums: its left position, its right one, and the sum's slot."""
    taps, (offset, position) = window.taps[axis], np.nonzero(wanted != PADDED)
    left, right = taps[position, :, None], taps[wanted[offset, position], :, None]
    if isinstance(window, Pool):
        _require(left.size * taps.shape[1] <= _LARGEST_TABLE)
        right = right.mT
    left, right, slots = np.broadcast_arrays(left, right, np.arange(len(left))[:, None, None])
    inside = (left != PADDED) & (right != PADDED)
    return left[inside], right[inside], slots[inside]


def _grouped(keys: Indices, values: Indices, count: int) -> Indices:
    """A row of `values` for each key from 0 to `count`."""
    order, sizes = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=count)
    table = np.full((count, sizes.max()), PADDED)
    table[np.arange(table.shape[1]) < sizes[:, None]] = values[order]
    return table


def _reading(links: Links, taps: Taps, source: Links) -> Links:
    _require(links.partners.size * taps.shape[1] <= 4 * _LARGEST_TABLE)
    right = taps[links.partners]
    inside = (links.partners[..., None] != PADDED) & (taps != PADDED) & (right != PADDED)
    # A transposed convolution, or a circular one after a crop, reads other offsets than its own.
    _require(bool((source.partners[:, taps] == right)[inside].all()))
    return Links(links.partners, np.where(inside, taps, PADDED), source.partners.shape[1])


def _require(condition: bool) -> None:
    if not condition:
        raise NotCoveredError("These windows cannot be taken one offset at a time.")


def merged(steps: Sequence[Sequence[Links]]) -> list[Links]:
    """For each step, its links along several axes, or along none, as those of one."""
    keys = [tuple(map(id, axes)) for axes in steps]
    distinct = {key: _merged(axes) for key, axes in dict(zip(keys, steps, strict=True)).items()}
    return [distinct[key] for key in keys]


def _merged(axes: Sequence[Links]) -> Links:
    result = Links(np.zeros((1, 1), np.intp), np.zeros((1, 1, 1), np.intp), 1)
    for links in axes:
        _require(result.partners.size * links.partners.size <= _LARGEST_TABLE)
        partners = _outer(result.partners, links.partners, links.partners.shape[1])
        others = _outer(result.others, links.others, links.reach)
        result = Links(partners, others, result.reach * links.reach)
    return result


def _outer(first: Indices, second: Indices, length: int) -> Indices:
    """All flat indices from one of `first` and one of `second`, which are below `length`."""
    shape = np.multiply(first.shape, second.shape)
    first = np.expand_dims(first, tuple(range(1, 2 * first.ndim, 2)))
    second = np.expand_dims(second, tuple(range(0, 2 * second.ndim, 2)))
    flat = np.where((first == PADDED) | (second == PADDED), PADDED, first * length + second)
    return flat.reshape(shape)


def as_runs(steps: Sequence[Links]) -> Runs:
    """Steps that share their links share their runs too."""
    known: dict[int, Indices] = {}
    runs: list[NDArray[np.void]] = []
    others: list[Indices] = []
    bounds = []
    for links in steps:
        if (key := id(links)) not in known:
            counts, found, named = _runs(links)
            found["first"] += sum(map(len, others))
            known[key] = np.column_stack([sum(map(len, runs)) + counts.cumsum() - counts, counts])
            runs.append(found)
            others.append(named)
        bounds.append(known[key])
    return Runs(np.array(bounds), np.concatenate(runs), np.concatenate(others))


def _runs(links: Links) -> tuple[Indices, NDArray[np.void], Indices]:
    """How many runs each offset has, the runs, and their others."""
    offset, position = np.nonzero(links.partners != PADDED)
    indices = np.column_stack([position, *(each[offset, position] for each in links[:2])])
    expected = np.where(indices == PADDED, PADDED, indices + 1)
    starts = np.ones(len(indices), bool)
    starts[1:] = (offset[1:] != offset[:-1]) | (indices[1:] != expected[:-1]).any(axis=1)
    runs, others = np.empty(starts.sum(), RUN), indices[starts, 2:]
    runs["position"], runs["partner"] = indices[starts, :2].T
    runs["length"] = np.diff(np.flatnonzero(starts), append=len(starts))
    runs["count"] = (others != PADDED).sum(axis=1)
    runs["first"] = runs["count"].cumsum() - runs["count"]
    counts = np.bincount(offset[starts], minlength=len(links.partners))
    return counts, runs, others[others != PADDED]
