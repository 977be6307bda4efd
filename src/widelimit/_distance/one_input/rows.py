"""The exact distance of every row alone. It depends on the row only through one variance."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev

from widelimit._distance.one_input.exact import distance_at, first_deviations
from widelimit._networks import MLP
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner

_NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2  # Every other one is a Chebyshev grid too.
_MISFIT = 1e-5


def row_distances(net: MLP, x: Array, p: float, runner: Runner) -> tuple[Array, Array]:
    """W_p of each row of `x` alone, with all outputs, and the numerical error of each."""
    firsts, row_of = np.unique(first_deviations(net, x), return_inverse=True)
    if net.activation.slopes is not None and not any(net.bias_variances[1:]) and firsts[-1]:
        # The output is then proportional to the first layer's deviation, and so is the distance.
        values, errors = np.outer(distance_at(net, float(firsts[-1]), p), firsts / firsts[-1])
        return values[row_of], errors[row_of]

    def compute(deviations: Array) -> Array:
        task = functools.partial(distance_at, net, p=p)
        return np.array(list(runner.map(task, deviations.tolist(), "Single rows")))

    values, errors = _interpolated(compute, firsts).T
    return values[row_of], errors[row_of]


def _interpolated(compute: Callable[[Array], Array], firsts: Array) -> Array:
    """Rows of (value, error) at sorted deviations, by Chebyshev pieces of log W in log deviation.

    The error is the misfit of the interpolant through half of the nodes, at the other half.
    """
    if len(firsts) <= len(_NODES):
        return compute(firsts)
    if not firsts[0]:
        return np.vstack([compute(firsts[:1]), _interpolated(compute, firsts[1:])])
    # Rows of one norm differ by rounding alone. A least length keeps the nodes distinct.
    logs = np.log(firsts)
    low, length = logs[0], max(logs[-1] - logs[0], 1e-6)
    values, errors = compute(np.exp(low + length * _NODES)).T
    if (values <= errors).all():  # Indistinguishable from 0, so there is no logarithm to fit.
        return np.tile([0.0, 2 * (values + errors).max()], (len(firsts), 1))
    if (values > errors).all():
        heights, noise = np.log(values), (errors / values).max()
        rough = Chebyshev.fit(_NODES[::2], heights[::2], len(_NODES) // 2)
        misfit = np.abs(rough(_NODES) - heights).max()
        if misfit <= _MISFIT + 3 * noise:
            found = np.exp(Chebyshev.fit(_NODES, heights, len(_NODES) - 1)((logs - low) / length))
            # Interpolation on these nodes magnifies their errors less than three times.
            return np.column_stack([found, found * np.expm1(misfit + 3 * noise)])
    middle = int(np.clip(np.searchsorted(logs, low + length / 2), 1, len(firsts) - 1))
    if length <= 1e-6:
        return np.tile([values[0], np.ptp(values) + errors.max()], (len(firsts), 1))
    return np.vstack([_interpolated(compute, part) for part in np.split(firsts, [middle])])
