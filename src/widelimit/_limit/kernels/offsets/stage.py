"""A stage as compiled loops see it: instructions, and the memory that they work on.

A slab is flat, in the order (rows, columns, lanes). The columns are the image's last axis, and the
rows are all its others. It holds covariances over both images' units, and the NTK has a second one.
A *field* is a number for each position of an image, and a *factor* one for the whole image. Both
are laid out like slabs, so that every innermost loop runs along contiguous memory.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels.offsets.geometry import Indices, Runs
from widelimit._networks.activations import arcs
from widelimit._support.checks import Array
from widelimit._support.compiled import aligned_rows

TINY = 1e-307  # It keeps 0 / 0 away, and changes no product of deviations that is kept.


class Op(enum.IntEnum):
    LOAD, WINDOW, POOL, COPY, ADD = range(5)  # These treat both kernels alike.
    AFFINE = 5
    SOURCE, SCALE, ACTIVATE, RECTIFY = range(6, 10)  # These read fields.


INSTRUCTION = np.dtype(
    [
        ("op", np.intp),
        ("step", np.intp),  # Its place in the stage, for its runs.
        ("row_step", np.intp),  # The same for its rows, or the place of a window that it took over.
        ("target", np.intp),  # The register that it writes, and if it is pointwise, reads.
        ("source", np.intp),  # Another that it reads.
        ("width", np.intp),  # The columns of the target.
        ("source_width", np.intp),
        ("size", np.intp),  # The positions of the target.
        ("first_field", np.intp),  # In positions.
        ("fields", np.intp),
        ("first_factor", np.intp),
        ("factors", np.intp),
        ("form", np.intp),
        ("constants", float, 2),
    ],
    align=True,
)


class Stage(NamedTuple):
    instructions: Any  # An array of `INSTRUCTION`.
    rows: Runs
    columns: Runs
    registers: int
    size: int  # The positions of its largest slab.
    width: int  # The columns of its widest.
    pooled: tuple[int, int]  # The rows and columns of its result.
    diagonal: Indices  # The slots of that result in which a position is paired with itself.
    rounding: float  # A smaller gap is taken as 0.
    # Whether an activation is not homogeneous. None, unlike False, keeps numba from compiling them.
    smooth: bool | None
    relu_tables: tuple = arcs.RELU_TABLES

    @property
    def offsets(self) -> int:
        return self.rows.bounds.shape[1] * self.columns.bounds.shape[1]


class Side(NamedTuple):
    """What a stage needs to know of some images."""

    fields: Array  # (fields × positions, images)
    factors: Array  # (factors, images): numbers that scale whole images.


class Workspace(NamedTuple):
    fields: Array  # (2, fields × positions × lanes)
    factors: Array  # (factors, a row): the products of both images'.
    slabs: Array  # (registers × kinds, a slab)
    by_row: Array  # (kinds, pooled rows × a row): one column offset, with only its rows pooled.
    spare: Array  # (6, a row)


def workspace(stage: Stage, side: Side, kinds: int, lanes: int) -> Workspace:
    row = stage.width * lanes
    return Workspace(
        aligned_rows(2, len(side.fields) * lanes),
        aligned_rows(len(side.factors), row),
        aligned_rows(stage.registers * kinds, stage.size * lanes),
        aligned_rows(kinds, stage.pooled[0] * row),
        aligned_rows(6, row),
    )


class Slabs(NamedTuple):
    """What one instruction needs of one offset."""

    each: Any  # The instruction.
    rows: Any  # Runs.
    columns: Any
    lanes: int
    values: Array  # The target.
    tangents: Array  # Empty without an NTK.
