"""`trained_distance`: checks its arguments, and says what to be wary of."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.trained.effort import require_feasible
from widelimit._distance.trained.measure import measure
from widelimit._distance.trained.quantiles import INTERVAL
from widelimit._distance.trained.results import TrainedDistance
from widelimit._distance.trained.widths import unmeasured, width_range
from widelimit._finite.subject import NetworkSubject, Subject, subject_of
from widelimit._finite.training.descent import Descent, require_stable, safe_rate
from widelimit._finite.training.trainer import Trainer
from widelimit._finite.variance_errors import Spread, spread_of
from widelimit._limit.inference.training import checked_targets
from widelimit._limit.sampling import require_gaussian_limit
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.budget import checked_effort
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, warn_accuracy
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted
from widelimit._support.streams import Seed, root_stream
from widelimit._torch import TorchModel


def trained_distance(
    net: Network | TorchModel,
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    *,
    steps: int,
    learning_rate: float,
    tolerance: float | None = None,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> TrainedDistance:
    """How far finite networks are from their limit after training.

    Independent networks take `steps` steps of full-batch gradient descent on half the mean squared
    error, over rows and outputs, as in `gradient_flow`. The limit takes the same discrete steps.
    The distance is W₂ between the two laws of an output at one test row, over the limit's deviation
    there, as a root mean square over test rows and outputs.

    Parameters
    ----------
    net
        An `MLP` or a `layers.Sequential`; only a plain stack of dense layers needs no PyTorch. Or
        a `TorchModel`, which is compared with its own linearisation at initialisation.
    x, y
        The training inputs, and targets of shape (inputs,) or (inputs, outputs of `net`).
    x_test
        The inputs at which to compare.
    steps, learning_rate
        A learning rate at which the limit diverges is refused, with the largest that will do.
        Finite networks that diverge anyway are counted and left out, with an `AccuracyWarning`.
    tolerance
        A relative distance, such as 0.05. Up to three more widths are then measured, each at half
        the effort, and the result's `width` is a range for the width that meets it.
    effort
        Scales the number of networks. At 1 they take up to about 25 seconds of one core, or what
        it takes to train 64 of them.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and progress bars.
        PyTorch's modules use several cores only through an executor of processes.
    """
    steps = checks.integer(steps, "steps", minimum=0)
    learning_rate = checks.real(learning_rate, "learning_rate", above=0)
    if tolerance is not None:
        tolerance = checks.real(tolerance, "tolerance", above=0)
    checks.same_order(x_test, "x_test", checks.column_names(x))
    subject = subject_of(net, x, Runner(workers, executor, progress))
    y = checked_targets(y, len(subject.x))
    schedule: dict[str, Any] = {"steps": steps, "learning_rate": learning_rate}
    return train(
        subject, y, x_test, **schedule, tolerance=tolerance, effort=checked_effort(effort), rng=rng
    )


def train(
    subject: Subject,
    y: Array,
    x_test: ArrayLike,
    *,
    steps: int,
    learning_rate: float | None,
    tolerance: float | None,
    effort: float,
    rng: Seed,
) -> TrainedDistance:
    """Without a `learning_rate`, it takes a quarter of the one at which training diverges."""
    if subject.network:
        require_gaussian_limit(subject.network.graph)
    subject, tests = subject.with_tests(x_test)
    trainer, (stream, further_stream) = Trainer(subject), root_stream(rng).spawn(2)
    if (targets := y[0].size) != subject.outputs:
        raise InputError(
            f"y has {counted(targets, 'column')}, but net has "
            f"{counted(subject.outputs, 'output')}. Give net one output for each column of y."
        )
    shape, width = (len(tests), *y.shape[1:]), None
    with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):  # Ranges are checked.
        rate = learning_rate or safe_rate(trainer.sharpness)
        descent = Descent(subject.x, y.reshape(len(y), -1), tests, steps, rate)
        require_feasible(trainer.ensemble(descent), descent, effort, subject.runner)
        require_stable(rate, trainer.sharpness, trainer.kernel_name)
        result, caveats, is_floored = measure(trainer, descent, effort, stream, shape)
        both = spread_of(subject, functools.partial(_rough, descent), effort, len(subject.x))
        spread = Spread(float(np.min(both.down)), float(np.max(both.up)))
        if tolerance is not None and is_floored:
            width = unmeasured(tolerance, None, "No test row has any variance left.")
        elif tolerance is not None:
            width = width_range(trainer, descent, result, tolerance, effort, further_stream, spread)
    for caveat in caveats:
        warn_accuracy(caveat)
    return dataclasses.replace(_widened(result, spread), width=width)


def _rough(descent: Descent, subject: NetworkSubject, effort: float) -> list[float]:
    """The distance, and the squared coupling, which is of the same order but far less noisy."""
    trainer = Trainer(subject)
    require_stable(descent.learning_rate, trainer.sharpness, trainer.kernel_name)
    found = measure(trainer, descent, effort, np.random.SeedSequence(0)).result
    return [math.hypot(found.relative, found.standard_error), found.coupling**2]


def _widened(result: TrainedDistance, spread: Spread) -> TrainedDistance:
    """With the errors of measured variances."""
    if not spread.matters:
        return result
    whole = spread.around(result._estimate)
    lower, upper = map(float, spread.ends(result.lower, result.upper, INTERVAL))
    return dataclasses.replace(
        result,
        standard_error=whole.standard_error,
        lower=lower,
        upper=upper,
        method=f"{result.method} Its ranges allow for the measured variances.",
        _range=(whole.lower, whole.upper),
    )
