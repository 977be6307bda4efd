"""A lower bound on the trailing eigen-directions, from the norms of blocks of them.

Taking each block's norm is a 1-Lipschitz map, and two laws on the line are at least as far apart as
their standard deviations. So W² ≥ Σ (σ − γ)², with σ and γ the deviations of a block's norm in the
network and in the limit. See docs/methods/bracket.md.
"""

import dataclasses
import itertools
import math

import numpy as np

from widelimit._distance.joint.eigenbasis import Eigenbasis
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

COLUMNS = 64  # Single outputs drawn from each network, unless it has too many for two draws.
_ENTRIES_AT_ONCE = 2**20
_MOST_ROTATED = 256  # The last block takes all directions beyond these, which need no rotation.
_GROWTH = 1.6  # Between the places where a block may end.
_SPACING = 0.25  # Of a trapezoidal rule whose error is about exp(−2π² / spacing).
_LOGS = np.arange(-80, 80, _SPACING)


def candidate_edges(first: int, rows: int) -> list[int]:
    """Where the blocks that cover the directions from `first` on may start and end."""
    edges = [first]
    while (edge := math.ceil(_GROWTH * edges[-1])) < min(rows, _MOST_ROTATED):
        edges.append(edge)
    return [*edges, rows] if first < rows else edges


def columns(outputs: int) -> int:
    """How many single outputs are drawn from each network."""
    return max(COLUMNS // outputs, 2) * outputs


def squared_norms(
    basis: Eigenbasis,
    factors: Array,
    edges: list[int],
    outputs: int,
    generator: np.random.Generator,
) -> Array:
    """Of some outputs of each network, on the directions before each edge.

    The shape is (networks, draws, edges). The last edge must be the number of rows.
    """
    (count, terms, rows), drawn = factors.shape, columns(outputs)
    inner, sums = np.array(edges[:-1], dtype=int), np.empty((count, drawn, len(edges)))
    for span in spans(count, max(_ENTRIES_AT_ONCE // (drawn * rows), 1)):
        checkpoint()
        normals = generator.standard_normal((span.stop - span.start, drawn, terms))
        y = normals / basis.unit @ factors[span]
        leading = np.square(y @ basis.vectors[:, : inner.max(initial=0)]).cumsum(axis=-1)
        sums[span, :, :-1], sums[span, :, -1] = leading[..., inner - 1], np.vecdot(y, y)
    return sums.reshape(count, -1, outputs, len(edges)).sum(axis=2)


@dataclasses.dataclass(frozen=True)
class BlockNorms:
    edges: list[int]
    limits: Array  # γ
    guesses: Array  # Of σ, from the pilot.

    @classmethod
    def fitted(cls, values: Array, edges: list[int], pilot: Array, outputs: int) -> "BlockNorms":
        """The blocks that do best on `pilot`, which holds the `squared_norms` at `edges`."""
        # For each edge, the best blocks before it: their Σ (σ − γ)², and each one's end, γ and σ.
        best: list[tuple[float, list[tuple[int, float, float]]]] = [(0.0, [])]
        for stop in range(1, len(edges)):
            choices = []
            for start, (total, blocks) in enumerate(best):
                limit = norm_deviation(values[edges[start] : edges[stop]], outputs)
                guess = max(math.sqrt(_variance(pilot[..., stop] - pilot[..., start])), limit)
                choices.append(
                    (total + (guess - limit) ** 2, [*blocks, (edges[stop], limit, guess)])
                )
            best.append(max(choices))
        ends, limits, guesses = np.reshape(best[-1][1], (-1, 3)).T
        return cls([edges[0], *map(int, ends)], limits, guesses)

    @property
    def forecast(self) -> float:
        """The squared bound on the pilot, which flatters it."""
        return float(np.square(self.guesses - self.limits).sum())

    def squared_distance(self, batch: Array) -> float:
        """From `squared_norms` at `edges`, an estimate whose mean is at most the blocks' W².

        (σ − γ)² is convex in σ², so it lies above its tangent at the guess.
        """
        blocks = zip(itertools.pairwise(batch.T), self.limits, self.guesses, strict=True)
        return sum(
            (1 - limit / guess) * (_variance((after - before).T) - limit * guess)
            for (before, after), limit, guess in blocks
            if guess > limit
        )


def norm_deviation(values: Array, outputs: int) -> float:
    """The standard deviation of the norm of `outputs` Gaussians with these eigenvalues.

    For Q the squared norm, E √Q = ∫ (1 − E exp(−t Q)) t^(−3/2) dt / 2√π.
    """
    if not (total := outputs * values.sum()):
        return 0.0
    logs = -outputs / 2 * np.log1p(2 * np.outer(np.exp(_LOGS), values / total)).sum(axis=1)
    mean = _SPACING * -np.expm1(logs) @ np.exp(-_LOGS / 2) / (2 * math.sqrt(math.pi))
    return math.sqrt(total * max(1 - mean**2, 0))


def _variance(squares: Array) -> float:
    """Of the norm, without bias, from its squares (networks, draws)."""
    norms = np.sqrt(np.maximum(squares, 0))
    return float(norms.mean(axis=1).var(ddof=1) + norms.var(axis=1).mean())
