"""How a posterior's distance changes with measured variances, to first order in 1/width."""

import dataclasses
import functools
import math

import numpy as np

from widelimit._finite.conditioning.first_order import FirstOrder, is_expandable
from widelimit._finite.conditioning.results import Tests
from widelimit._finite.expansion.fluctuations import limit_kernels
from widelimit._finite.subject import NetworkSubject, network_subject
from widelimit._finite.variance_errors import Spread, spread_of
from widelimit._networks.activations import activation
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, spans

_ROUGH_ROWS = 128  # Of more training rows, each of these stands for several, with less noise.


def posterior_spreads(problem: FirstOrder, tests: Array, runner: Runner) -> tuple[Spread, Spread]:
    """That of the distance's `rms`, and that of its values in one row."""
    subject = network_subject(problem.net, problem.x[:1], runner)
    found = spread_of(subject, functools.partial(_rough, problem, tests), problem.effort)
    if not found.matters:
        return Spread(), Spread()
    return Spread(*(each[0] for each in found)), Spread(*(each[1:] for each in found))


def _rough(problem: FirstOrder, tests: Array, subject: NetworkSubject, effort: float) -> Array:
    """To first order, the `rms` and then each value of a distance, under the subject's network."""
    assert subject.stack
    net, step = subject.stack, math.ceil(len(problem.x) / _ROUGH_ROWS)
    if not is_expandable(net):  # A smooth step stands in for the jump.
        net = dataclasses.replace(net, activation=activation("tanh"))
    x, y, noise = problem.x[::step], problem.y[::step], problem.noise[::step] / step
    method, rows, values, deviations = FirstOrder(net, x, y, noise, effort, 0), len(x), [], []
    for block in (tests[span] for span in spans(len(tests), method.block)):
        kernel = limit_kernels(net, np.concatenate([x, block]))[-1]
        solved = np.linalg.solve(kernel[:rows, :rows] + np.diag(noise), kernel[:rows, rows:]).T
        variance = kernel.diagonal()[rows:] - np.vecdot(solved, kernel[rows:, :rows])
        deviations.append(np.sqrt(np.maximum(variance, 0))[:, None])
        found, _ = method.displacements(Tests(block, solved @ y, deviations[-1]), subject.runner)
        values.append(np.linalg.norm(found.mean(axis=2), axis=-1))
    relative = np.concatenate(values)
    return np.append(np.linalg.norm(relative), relative * np.concatenate(deviations))
