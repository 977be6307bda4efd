"""Assignment by the auction algorithm with ε-scaling (Peyré and Cuturi, 2019).

For two samples of 3000 points it is 3 times as fast as POT's network simplex in two dimensions, and
16 times in six; SciPy's assignment solver is slower still (benchmarks/own_numerics.py). Its plan is
proven like any other, with its prices as the potentials.
"""

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.transport.clouds import EPS, Coupling
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit._support.interrupts import interruptibly

_SHORTLIST = 16  # Columns that a row remembers from its last scan.
_FIRST_EPSILON = 1 / 25  # Of the mean cost.
_SCALING = 5  # From one round's ε to the next.
_MOST_ROUNDS = 40
_MOST_SCANS = 250  # For each row, over all rounds. The simplex would be quicker than more.
_MOST_BIDS = 5000  # Likewise.


def auction_plan(costs: Array, tolerance: float) -> Coupling | None:
    """A permutation whose cost should be the least to a relative `tolerance`.

    None if the bidding goes on for longer than the simplex would take.
    """
    size = len(costs)
    prices, columns = np.zeros(size), np.empty(size, np.intp)
    shortlists = np.zeros((size, min(_SHORTLIST, size - 1)), np.intp)
    listed_costs, cutoffs = np.zeros(shortlists.shape), np.full(size, -np.inf)
    budget, rows = size * np.array([_MOST_SCANS, _MOST_BIDS]), np.arange(size)
    epsilon = _FIRST_EPSILON * float(costs.mean())
    for _ in range(_MOST_ROUNDS):
        state = prices, columns, shortlists, listed_costs, cutoffs, budget
        if not epsilon or not interruptibly(_bid, costs, epsilon, *state):
            return None
        # The mean cost is now within ε of the least. A smaller step would be lost in the prices.
        if epsilon <= max(tolerance * costs[rows, columns].mean(), 16 * EPS * prices.max()):
            return Coupling(rows, columns, np.full(size, 1 / size), np.median(prices) - prices)
        epsilon /= _SCALING
    return None


@compiled
def _bid(
    costs: Array,
    epsilon: float,
    prices: Array,
    columns: NDArray[np.intp],
    shortlists: NDArray[np.intp],
    listed_costs: Array,
    cutoffs: Array,
    budget: NDArray[np.int64],
) -> bool:
    """One round: rows bid until each holds a column within ε of its cheapest, in cost plus price.

    Prices only rise, so no column outside a row's shortlist is ever cheaper than its cutoff.
    Returns False once the `budget` of scans or of bids is spent.
    """
    size, length = shortlists.shape
    holders, queue = np.full(size, -1), np.arange(size)
    values, places = np.empty(length + 1), np.empty(length + 1, np.intp)
    head, waiting = 0, size
    while waiting:
        if budget[0] <= 0 or budget[1] <= 0:
            return False
        row = queue[head]
        best, second, column = np.inf, cutoffs[row], 0
        for k in range(length):
            value = listed_costs[row, k] + prices[shortlists[row, k]]
            second = min(second, max(best, value))
            if value < best:
                best, column = value, shortlists[row, k]
        if best > cutoffs[row]:
            _cheapest(costs[row], prices, values, places)
            for k in range(length):
                shortlists[row, k], listed_costs[row, k] = places[k], costs[row, places[k]]
            best, second, column, cutoffs[row] = values[0], values[1], places[0], values[length]
            budget[0] -= 1
        budget[1] -= 1
        prices[column] += second - best + epsilon
        if holders[column] < 0:
            waiting -= 1
        else:
            queue[(head + waiting) % size] = holders[column]
        holders[column], columns[row], head = row, column, (head + 1) % size
    return True


@compiled
def _cheapest(costs: Array, prices: Array, values: Array, places: NDArray[np.intp]) -> None:
    """Fills `values` with the least sums of cost and price, ascending, and `places` with where."""
    for k in range(len(values)):
        values[k] = np.inf
    worst = np.inf
    for j in range(len(costs)):
        value = costs[j] + prices[j]
        if value < worst:
            k = len(values) - 1
            while k and values[k - 1] > value:
                values[k], places[k] = values[k - 1], places[k - 1]
                k -= 1
            values[k], places[k] = value, j
            worst = values[-1]
