"""Finds the tiles of an unfinished kernel that can be trusted.

A checksum covers a tile, and symmetry covers its mirror image. A checksum of 0 marks a tile that
is still to be computed.
"""

import zlib

import numpy as np

from widelimit._limit.kernels.tiling import Rows, Tiling, crossing
from widelimit._support.checks import Array
from widelimit._support.unfinished import CHECKSUM, Checksums

_ROUNDING = 1e-12


def checksum(kernel: Array, rows: Rows, columns: Rows) -> int:
    return zlib.crc32(np.ascontiguousarray(kernel[crossing(rows, columns)]).data) or 1


def sound_tiles(kernel: Array, tiling: Tiling, stored: Checksums) -> Checksums:
    """The `stored` checksums, with 0 for every tile that is damaged."""
    found = stored.copy()
    for number, place in zip(np.flatnonzero(stored), tiling.places(stored != 0), strict=False):
        if checksum(kernel, *place) != stored[number] or not _is_mirrored(kernel, *place):
            found[number] = 0
    return found


def plausible_tiles(kernel: Array, tiling: Tiling, count: int, diagonal: Array) -> Checksums:
    """Checksums for the first `count` tiles of a file of format 1, which stored none.

    Each entry is checked against its second copy: its mirror image, or the fresh `diagonal`. One
    mismatch condemns all tiles, since a long stretch of damage can cover both copies of others.
    """
    found = np.zeros(tiling.count, CHECKSUM)
    inputs = np.arange(len(kernel))
    for number, (rows, columns) in enumerate(tiling.places(np.arange(tiling.count) < count)):
        tile = kernel[crossing(rows, columns)]
        if not tile.all():  # Zeros may be a tile that was never written.
            continue
        own = np.intersect1d(inputs[rows], inputs[columns])
        fits_diagonal = np.allclose(kernel[own, own], diagonal[own], rtol=_ROUNDING, atol=0)
        if not (fits_diagonal and _is_mirrored(kernel, rows, columns)):
            return np.zeros(tiling.count, CHECKSUM)
        found[number] = checksum(kernel, rows, columns)
    return found


def _is_mirrored(kernel: Array, rows: Rows, columns: Rows) -> bool:
    return np.array_equal(kernel[crossing(rows, columns)], kernel[crossing(columns, rows)].T)
