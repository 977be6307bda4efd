"""Equal inputs are computed once, so that their entries are equal to the last bit."""

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import has_noise_per_row
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans


def distinct_points(graph: Graph[Node], x: Array) -> tuple[Array, NDArray[np.intp]]:
    """`distinct_rows`, unless the network treats equal rows differently, as dropout does."""
    return (x, np.arange(len(x))) if has_noise_per_row(graph) else distinct_rows(x)


def distinct_rows(x: Array) -> tuple[Array, NDArray[np.intp]]:
    """The distinct inputs in order of first appearance, and each input's place among them."""
    flat = x.reshape(len(x), -1)
    # Only inputs with equal fingerprints are compared in full. BLAS would not do here: its
    # rounding depends on a row's position.
    fingerprints = np.einsum("ij,j->i", flat, np.cos(np.arange(flat.shape[1])))
    if len(set(fingerprints.tolist())) == len(x) and not np.isnan(fingerprints).any():
        return x, np.arange(len(x))
    _, group, sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    first = np.arange(len(x))
    seen: dict[bytes, int] = {}
    for row in np.flatnonzero(sizes[group] > 1).tolist():
        first[row] = seen.setdefault((flat[row] + 0.0).tobytes(), row)  # + 0.0 clears −0.0.
    kept, place = np.unique(first, return_inverse=True)
    return (x if len(kept) == len(x) else x[kept]), place


def first_rows(place: NDArray[np.intp]) -> NDArray[np.intp]:
    """The row at which each distinct input first appears."""
    return place if place[-1] == len(place) - 1 else np.unique(place, return_index=True)[1]


def spread(matrix: Array, place: NDArray[np.intp], place2: NDArray[np.intp]) -> None:
    """Fills `matrix` from its entries between the inputs' first appearances.

    Those keep their values, so a call that was cut short can be repeated.
    """
    if place[-1] == len(place) - 1 and place2[-1] == len(place2) - 1:
        return
    first, first2 = first_rows(place)[place], first_rows(place2)[place2]
    for rows in spans(len(place), max(1, 2**18 // matrix[0].size)):
        checkpoint()
        matrix[rows] = matrix[first[rows]].take(first2, axis=1)
