"""What an unfinished kernel must pass before a later run continues it.

Its settings hold everything that decides the bits of a kernel. A checksum covers each tile, and
symmetry covers its mirror image. A checksum of 0 marks a tile that is still to be computed.
"""

import hashlib
import zlib
from importlib.metadata import version

import numpy as np

import widelimit
from widelimit._limit.kernels.diagonal import Errors
from widelimit._limit.kernels.driver import fill_kernel
from widelimit._limit.kernels.tiling import Rows, Tiling, crossing
from widelimit._networks import Network
from widelimit._support.checks import Array
from widelimit._support.parallel import SERIAL, spans
from widelimit._support.unfinished import CHECKSUM, Checksums, Settings

_LIBRARIES = ("numpy", "scipy", "numba")
_KEPT_CHARACTERS = 1500  # Even if JSON doubles each, the settings stay within 4 kB.
_SHOWN_CHARACTERS = 200  # Of a network, in a message.
# Pairs of releases of which the later can continue the work of the earlier.
_SAME_TILES = {("widelimit", earlier, "2.0.0") for earlier in ("1.0.0", "1.1.0", "1.2.0")}
_ROUNDING = 1e-9  # Relative to the variances: what another processor may change.
_DIAGONAL_ROUNDING = 1e-12  # Relative: what other blocks of inputs may change.


def run_settings(net: Network, x: Array, kind: str, tiling: Tiling) -> Settings:
    text, side = repr(net), tiling.left
    return {
        "shape": [len(x), len(x)],
        "steps": tiling.count,
        "kind": kind,
        "network": _cut(text.encode("ascii", "backslashreplace").decode(), _KEPT_CHARACTERS),
        "network_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "inputs": list(x.shape),
        "inputs_sha256": _digest(x),
        "versions": versions(),
        "tiling": [side.blocks[0].stop, side.panels[0].stop],
        "probe": _probe(x, kind, tiling).tolist(),
    }


def versions() -> dict[str, str]:
    return {"widelimit": widelimit.__version__} | {name: version(name) for name in _LIBRARIES}


def _digest(x: Array) -> str:
    digest = hashlib.sha256()
    for rows in spans(len(x), max(1, 2**20 // x[0].size)):
        digest.update(x[rows].astype("<f8").tobytes())
    return digest.hexdigest()


def _probe(x: Array, kind: str, tiling: Tiling) -> Array:
    """The kernel of three inputs. It shows an edit to a custom activation that keeps its name."""
    flat = x.reshape(len(x), -1)
    largest = int(np.maximum(flat.max(axis=1), -flat.min(axis=1)).argmax())
    few, kernel = x[[0, -1, largest]], np.empty((3, 3))
    fill_kernel(Tiling(tiling.program, few, None, SERIAL), [kernel], (kind,), Errors())
    return kernel


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} [...]"


def _excerpt(old: str, new: str) -> str:
    """A part of `old` that shows where `new` first departs from it."""
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    if same < _SHOWN_CHARACTERS * 3 // 4:
        return _cut(old, _SHOWN_CHARACTERS)
    start = old.rfind(" ", 0, same - _SHOWN_CHARACTERS // 2) + 1
    return f"[...] {_cut(old[start:], _SHOWN_CHARACTERS)}"


def other_kernel(before: Settings, now: Settings) -> str | None:
    """What made the kernel `before` a different one, to follow "with". None if nothing did."""
    if before.get("network_sha256") != now["network_sha256"]:
        return f"another network, {_excerpt(str(before.get('network')), now['network'])}"
    if any(before.get(name) != now[name] for name in ("inputs", "inputs_sha256", "shape")):
        if (shape := before.get("inputs", [])) == now["inputs"]:
            return "other inputs of the same shape (check the file and the table's options)"
        return f"other inputs, of shape {tuple(shape)} and not {tuple(now['inputs'])}"
    if before.get("kind") != now["kind"]:
        return f"--kind {before.get('kind')}, not {now['kind']}"
    old, new = np.array(before.get("probe", ()), float), np.array(now["probe"])
    deviations = np.sqrt(new.diagonal())
    allowed = _ROUNDING * np.outer(deviations, deviations)
    if old.shape != new.shape or (abs(old - new) > allowed).any():
        return "another network of the same description (its code has changed)"
    return None


def other_run(before: Settings, now: Settings) -> str | None:
    """As `other_kernel`, but also for what changes only the rounding or the order of the tiles."""
    if cause := other_kernel(before, now):
        return cause
    for name, number in now["versions"].items():
        found = before.get("versions", {}).get(name)
        if found != number and (name, found, number) not in _SAME_TILES:
            return f"{name} {found}, not {number}"
    if any(before.get(name) != now[name] for name in ("tiling", "steps")):
        return "another tiling, by another build of widelimit"
    return None


def checksum(kernel: Array, rows: Rows, columns: Rows) -> int:
    return zlib.crc32(np.ascontiguousarray(kernel[crossing(rows, columns)]).data) or 1


def sound_tiles(kernel: Array, tiling: Tiling, stored: Checksums) -> Checksums:
    """The `stored` checksums, with 0 for every tile that is damaged."""
    checksums = stored.copy()
    for number, place in zip(np.flatnonzero(stored), tiling.places(stored != 0), strict=False):
        if checksum(kernel, *place) != stored[number] or not _is_mirrored(kernel, *place):
            checksums[number] = 0
    return checksums


def plausible_tiles(kernel: Array, tiling: Tiling, count: int, diagonal: Array) -> Checksums:
    """Checksums for the first `count` tiles of a file of format 1, which stored none.

    Each entry is checked against its second copy: its mirror image, or the fresh `diagonal`. One
    mismatch condemns all tiles, since a long stretch of damage can cover both copies of others.
    """
    checksums = np.zeros(tiling.count, CHECKSUM)
    inputs = np.arange(len(kernel))
    for number, (rows, columns) in enumerate(tiling.places(np.arange(tiling.count) < count)):
        tile = kernel[crossing(rows, columns)]
        if not tile.all():  # Zeros may be a tile that was never written.
            continue
        own = np.intersect1d(inputs[rows], inputs[columns])
        fits_diagonal = np.allclose(
            kernel[own, own], diagonal[own], rtol=_DIAGONAL_ROUNDING, atol=0
        )
        if not (fits_diagonal and _is_mirrored(kernel, rows, columns)):
            return np.zeros(tiling.count, CHECKSUM)
        checksums[number] = checksum(kernel, rows, columns)
    return checksums


def _is_mirrored(kernel: Array, rows: Rows, columns: Rows) -> bool:
    return np.array_equal(kernel[crossing(rows, columns)], kernel[crossing(columns, rows)].T)
