"""How many networks to train, to linearise and to start."""

from typing import NamedTuple

from widelimit._distance.trained.quantiles import GROUPS
from widelimit._finite.training.descent import Descent
from widelimit._finite.training.limit import Starts
from widelimit._finite.training.runs import CURVES
from widelimit._finite.training.trainer import Ensemble
from widelimit._support.budget import Budget, require_time
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner

BUDGET = Budget(nanoseconds=25e9, least=2 * GROUPS)
_TRAINED_SHARE, _UNTRAINED_SHARE, _STARTS_SHARE = 0.6, 0.3, 0.1
# Small problems stop at these counts, times the effort, rather than use the whole budget.
_MOST_TRAINED, _MOST_UNTRAINED, _MOST_STARTS = 8192, 32768, 16384
_JACKKNIFE = 8.0 * GROUPS  # Nanoseconds to sort one value once for each group.
_COPIES_HELD = 10


class Counts(NamedTuple):
    """Multiples of `GROUPS`, so that a network is in the same group in every sample."""

    trained: int
    untrained: int
    starts: int


def affordable(ensemble: Ensemble, descent: Descent, effort: float) -> float:
    """The networks that the budget could train."""
    return BUDGET.affordable(_network_cost(ensemble, descent, True), effort, _TRAINED_SHARE)


def require_feasible(ensemble: Ensemble, descent: Descent, effort: float, runner: Runner) -> None:
    cost = _network_cost(ensemble, descent, True)
    draws = _count(affordable(ensemble, descent, effort), effort * _MOST_TRAINED, BUDGET.least)
    remedy = "Use fewer steps or inputs, or narrow the network."
    if draws > BUDGET.least:
        remedy = "Lower the effort."
    require_time(draws * cost, f"Training {draws:,} of these networks", remedy, runner)
    require_memory(8.0 * 3 * CURVES * descent.steps, "The training curves", "Use fewer steps.")
    ensemble.require_room(runner)


def plan_counts(
    ensemble: Ensemble, starts: Starts | None, descent: Descent, effort: float
) -> Counts:
    trained = affordable(ensemble, descent, effort)
    if starts is None:
        counts = Counts(
            _count(trained / _TRAINED_SHARE, effort * _MOST_TRAINED, BUDGET.least), 0, 0
        )
    else:
        trained = _count(trained, effort * _MOST_TRAINED, BUDGET.least)
        cost = _network_cost(ensemble, descent, False)
        # Where the least that can be trained overruns the budget, the cheap samples keep in step.
        spent = trained * _network_cost(ensemble, descent, True)
        budget = max(effort * BUDGET.nanoseconds, spent / _TRAINED_SHARE)
        start = starts.nanoseconds + 2 * _JACKKNIFE * starts.values * len(descent.x_test)
        counts = Counts(
            trained,
            _count(_UNTRAINED_SHARE * budget / cost, max(effort * _MOST_UNTRAINED, 4 * trained), 0),
            _count(_STARTS_SHARE * budget / start, max(effort * _MOST_STARTS, 2 * trained), GROUPS),
        )
    values = ensemble.signs * (counts.trained + counts.untrained) * descent.y.shape[1]
    values += counts.starts * starts.values if starts else 0
    size = 8.0 * _COPIES_HELD * values * len(descent.x_test)
    require_memory(size, "The networks' predictions", "Lower the effort, or use fewer test rows.")
    return counts


def _network_cost(ensemble: Ensemble, descent: Descent, trained: bool) -> float:
    values = 2 * (ensemble.signs + trained) * len(descent.x_test) * descent.y.shape[1]
    return ensemble.nanoseconds(trained) + _JACKKNIFE * values


def _count(afforded: float, most: float, least: int) -> int:
    return max(GROUPS * round(min(afforded, most) / GROUPS), least)
