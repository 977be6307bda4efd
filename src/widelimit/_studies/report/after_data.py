"""A report's rows for conditioning and for training, from a few rows of the table."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._distance.planning.search import Width
from widelimit._distance.trained import safe_learning_rate, trained_distance
from widelimit._finite.conditioning import finite_posterior, posterior_width
from widelimit._limit.kernels import distinct_rows
from widelimit._networks.graph import lower
from widelimit._studies.report.answers import Answer
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._support.estimate import Estimate
from widelimit._support.parallel import Runner
from widelimit._support.ratios import ratio
from widelimit._support.results import Result
from widelimit._torch import TorchModel
from widelimit._torch.running import calls

_CONDITIONED_ROWS, _TRAINED_ROWS, _TEST_ROWS = 32, 16, 10
_NOISE_VARIANCE, _STEPS = 0.1, 100
_POSTERIOR_EFFORT, _LEAST_POSTERIOR_EFFORT = 0.4, 0.25  # Shorter chains seldom converge.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subset(Result):
    """The rows of x that the answers after data rest on, counted from 0."""

    conditioned: tuple[int, ...]
    trained: tuple[int, ...]
    tests: tuple[int, ...]


def checked_target(target: ArrayLike, rows: int) -> NDArray[Any]:
    """Numbers, or the labels of classes as text."""
    checks.refuse_non_numbers(target, "target")
    values = np.asarray(target)
    is_text = values.dtype.kind in "OUS" and all(isinstance(each, str) for each in values.flat)
    if (
        values.dtype.kind == "O"
        and not is_text
        and any(isinstance(each, str) for each in values.flat)
    ):
        row = next(index for index, each in enumerate(values.flat) if not isinstance(each, str))
        raise InputError(f"target has labels, but none at index {row}. Drop such rows.")
    values = values.astype(str) if is_text else checks.finite_array(target, "target")
    if values.shape[:1] != (rows,) or values.ndim > 2 - is_text:
        raise InputError(
            f"target needs a value for each of the {rows:,} rows; got shape {values.shape}."
        )
    return values[:, 0] if values.shape[1:] == (1,) else values


def choose_subset(x: Array, seed: int) -> Subset:
    """At random among the distinct rows, so that no test row is a training row."""
    first = np.unique(distinct_rows(x.astype(float))[1], return_index=True)[1]
    if len(first) < 3:
        raise NotCoveredError("It needs at least three different rows.")
    order = np.random.default_rng([seed, 1]).permutation(first).tolist()
    count = min(_TEST_ROWS, len(order) // 3)
    tests, rest = tuple(order[:count]), tuple(order[count:])
    return Subset(conditioned=rest[:_CONDITIONED_ROWS], trained=rest[:_TRAINED_ROWS], tests=tests)


def standard_targets(net: Any, x: Array, target: NDArray[Any]) -> tuple[Array, str]:
    """A column for each of the network's outputs, of mean 0 and variance 1, and what they are."""
    if isinstance(net, TorchModel):
        with net._trial(x[:8]) as (module, rows):
            outputs = calls.run(module, rows).shape[1]
    else:
        outputs = lower(net, x.shape[1:]).last.channels
    if outputs > 1000:
        raise NotCoveredError(
            f"The network has {outputs:,} outputs, and a report trains at most 1,000."
        )
    what = "the standardised target" + " at every output" * (outputs > 1 and target.ndim == 1)
    if target.ndim == 1:
        classes, counts = np.unique(target, return_counts=True)
        if 1 < len(classes) == outputs:
            target, what = target[:, None] == classes, "standardised one-hot labels"
        elif target.dtype.kind == "U":
            commonest = classes[counts.argmax()]
            target, what = (
                target == commonest,
                f"whether the class is {str(commonest)!r}, standardised",
            )
    elif target.shape[1] != outputs:
        raise InputError(
            f"target has {target.shape[1]} columns, but the network has {outputs} outputs."
        )
    values = target.reshape(len(x), -1).astype(float)
    values = ratio(values, np.abs(values).max(axis=0))
    values -= values.mean(axis=0)
    if is_constant(target.reshape(len(x), -1).astype(float)).any():
        raise NotCoveredError("The target, or one of its columns, is constant.")
    deviation = values.std(axis=None if target.dtype == bool else 0)  # Classes share one scale.
    return np.broadcast_to(values / deviation, (len(x), outputs)), what


@dataclasses.dataclass(frozen=True)
class AfterData:
    net: Any
    x: Array
    y: Array
    what: str  # The targets, in words.
    subset: Subset
    tolerance: float
    effort: float
    seed: int
    runner: Runner

    def _rows(self, train: tuple[int, ...]) -> tuple[Array, Array, Array, str]:
        tests = list(self.subset.tests)
        phrase = f"{len(train)} random rows and {self.what}, at {len(tests)} other rows"
        return self.x[list(train)], self.y[list(train)], self.x[tests], phrase

    def conditioned(self, width: int | None) -> Answer:
        """`width` is the one that all hidden layers share, if they do."""
        if isinstance(self.net, TorchModel):
            raise NotCoveredError("It needs a plain stack of dense layers with Gaussian weights.")
        x, y, tests, phrase = self._rows(self.subset.conditioned)
        options: dict[str, Any] = vars(self.runner)
        effort = max(_POSTERIOR_EFFORT * self.effort, _LEAST_POSTERIOR_EFFORT)
        fitted = finite_posterior(
            self.net, x, y, noise_variance=_NOISE_VARIANCE, effort=effort, rng=self.seed, **options
        )
        found = fitted.distance(tests, **options)
        method = (
            f"sampled: finite_posterior ({found.method}) with noise variance {_NOISE_VARIANCE}, "
            f"on {phrase}"
        )
        if not found.converged:
            raise NotCoveredError("The sampler did not converge. Raise effort.")
        try:
            needed = posterior_width(fitted, tests, self.tolerance, self.runner)
        except NotCoveredError as reason:
            planned = Width(None, None, str(reason))
        else:
            points = {width: found.rms} | (
                {} if needed.caveat else {needed.estimated: self.tolerance}
            )
            planned = Width(
                None if needed.caveat else needed.estimated,
                (needed.lower, needed.upper),
                needed.caveat or "From the correction of order 1/width; not a bound.",
                tuple(sorted((each, value) for each, value in points.items() if each)),
            )
        estimate = Estimate.between(found.rms, *found.relative_range, found.kind, method)
        return Answer.of(estimate, planned)

    def trained(self) -> Answer:
        x, y, tests, phrase = self._rows(self.subset.trained)
        rate = safe_learning_rate(self.net, x, self.runner)
        found = trained_distance(
            self.net,
            x,
            y,
            tests,
            steps=_STEPS,
            learning_rate=rate,
            tolerance=self.tolerance,
            effort=self.effort,
            rng=self.seed,
            **vars(self.runner),
        )
        method = (
            f"sampled: trained_distance after {_STEPS} steps at learning rate {rate:g}, on {phrase}"
        )
        if isinstance(self.net, TorchModel):
            method += ", against the model's own linearisation"
        needed = found.width
        assert needed
        points = zip(needed.widths, needed.distances, strict=True)
        curve = tuple(sorted(each for each in points if math.isfinite(each[1])))
        # No rate is assumed, so there is a range and no single width.
        planned = Width(None, (needed.lower, needed.upper), needed.method, curve)
        estimate = Estimate.between(found.relative, *found.relative_range, found.kind, method)
        return Answer.of(estimate, planned)
