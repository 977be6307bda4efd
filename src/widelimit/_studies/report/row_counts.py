"""How the joint distance of a report grows with the number of rows."""

import contextlib

import numpy as np

from widelimit._distance.joint import estimate_distance
from widelimit._distance.joint.estimates import estimate_by_sampling
from widelimit._limit.kernels import limit_size
from widelimit._networks.graph import as_mlp, is_gaussian, lower
from widelimit._studies.report.findings import Report
from widelimit._support.errors import ConvergenceError, FloatRangeError, ResourceError
from widelimit._support.parallel import Runner
from widelimit._torch import TorchModel

_MOST_SIZES = 5


def joint_by_rows(report: Report, runner: Runner) -> dict[int, float]:
    """Estimates on nested random subsets, short of all the rows. Empty for a single row."""
    net, found, kernel, x = report.network, report.distance, report._kernel, report._x
    if found is None or kernel is None or len(x) < 2 or isinstance(net, TorchModel):
        return {}
    graph, curve = lower(net, x.shape[1:]), {}
    if not is_gaussian(graph):  # Only a stored report has a joint distance then.
        return {}
    mlp, order = as_mlp(graph), np.random.default_rng(report.seed).permutation(len(x))
    for count in sorted(
        {round(each) for each in np.geomspace(1, len(x), _MOST_SIZES + 1)} - {len(x)}
    ):
        rows = order[:count]
        if size := limit_size(kernel.diagonal()[rows], graph.last.channels):
            with contextlib.suppress(ResourceError, ConvergenceError, FloatRangeError):
                if mlp:
                    value = estimate_distance(mlp, x[rows].reshape(count, -1), report.seed, runner)
                else:
                    effort = report._effort / _MOST_SIZES
                    value = estimate_by_sampling(net, x[rows], effort, report.seed, runner)
                curve[count] = value / size
    return curve
