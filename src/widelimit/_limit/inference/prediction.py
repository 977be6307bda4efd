"""Predictions, computed for a block of tests at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.inference.training import Anchors
from widelimit._limit.kernels import kernel_diagonals, kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit._support.progress import progress_bar
from widelimit._support.results import Result

# From the kernels between some tests and the training inputs to (mean, P, Q), each with a row for
# each test. The predicted covariance is the prior's, less the symmetric part of P Qᵀ.
Rule: TypeAlias = Callable[..., tuple[Array, Array, Array]]

Outcome = TypeVar("Outcome")

_CHUNK_ENTRIES = 2**24  # Of the kernel between tests and training inputs, in memory at a time.
_BLOCK = 256  # The tests in one thread's task.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prediction(Result):
    """A Gaussian prediction at test inputs, without observation noise.

    For an array of training times, each array has a further first axis, for the times.

    Attributes
    ----------
    mean
        Shape (tests,) or (tests, targets), as y has one dimension or two.
    variance
        Shape (tests,), shared by all targets. Never negative.
    covariance
        Shape (tests, tests) with ``full_covariance=True``, and otherwise None.
    """

    mean: Array
    variance: Array
    covariance: Array | None

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=6, edgeitems=2):
            mean, variance = (" ".join(str(each).split()) for each in (self.mean, self.variance))
        covariance = None if self.covariance is None else f"array of shape {self.covariance.shape}"
        return f"Prediction(mean={mean}, variance={variance}, covariance={covariance})"


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Applies a rule to tests. Of the kernels in `kinds`, the first is the prior covariance."""

    net: Network
    data: Anchors
    kinds: tuple[str, ...]
    runner: Runner

    def checked(self, x_test: ArrayLike) -> Array:
        checks.same_order(x_test, "x_test", self.data.columns)
        return checks.inputs_like(x_test, "x_test", self.data.x)

    def means(self, tests: Array, rule: Callable[..., Array]) -> Array:
        """The means alone, which cost far less than variances."""
        return self._shaped(list(self._blocks(tests, rule)))

    def predict(self, tests: Array, rule: Rule, full_covariance: bool) -> Prediction:
        return next(self.predict_each(tests, [rule], full_covariance))

    def predict_each(
        self, tests: Array, rules: Sequence[Rule], full_covariance: bool
    ) -> Iterator[Prediction]:
        """Variances share one kernel."""
        if full_covariance:
            yield from (self._with_covariance(tests, rule) for rule in rules)
            return
        blocks = self._blocks(tests, lambda *crosses: [_marginals(*r(*crosses)) for r in rules])
        prior = self.prior_variances(tests)
        for parts in zip(*blocks, strict=True):
            means, explained = zip(*parts, strict=True)
            variance = np.maximum(prior - np.concatenate(explained), 0)
            yield Prediction(self._shaped(means), variance, None)

    def prior_variances(self, tests: Array) -> Array:
        return kernel_diagonals(self.net, tests, self.kinds[:1], self.runner)[0]

    def _with_covariance(self, tests: Array, rule: Rule) -> Prediction:
        require_memory(
            8.0 * len(tests) * (len(tests) + 4 * len(self.data.x)),
            f"The covariance of {len(tests):,} tests",
            "Use fewer, or ask for their variances only.",
        )
        means, lefts, rights = zip(*self._blocks(tests, rule), strict=True)
        (covariance,) = kernel_matrices(self.net, tests, None, self.kinds[:1], self.runner)
        blocks = spans(len(tests), _BLOCK)

        def explain(row: int) -> None:
            for column in range(row + 1):
                part = lefts[row] @ rights[column].T
                if lefts[row] is not rights[row]:
                    part = (part + rights[row] @ lefts[column].T) / 2
                part = covariance[blocks[row], blocks[column]] - part
                if row == column:
                    part = (part + part.T) / 2
                covariance[blocks[row], blocks[column]] = part
                covariance[blocks[column], blocks[row]] = part.T
                checkpoint()

        list(Runner(self.runner.workers).map(explain, range(len(blocks)), "Covariance"))
        variance = np.maximum(covariance.diagonal(), 0)
        np.fill_diagonal(covariance, variance)
        return Prediction(self._shaped(means), variance, covariance)

    def _blocks(self, tests: Array, rule: Callable[..., Outcome]) -> Iterator[Outcome]:
        quiet = dataclasses.replace(self.runner, progress=False)
        threads = Runner(self.runner.workers)  # The factor is too large to send to an executor.
        size = _BLOCK * max(4, _CHUNK_ENTRIES // (_BLOCK * len(self.data.x)))
        total = len(spans(len(tests), _BLOCK))

        @np.errstate(over="ignore", invalid="ignore")  # The means are checked at the end.
        def apply(crosses: list[Array]) -> Outcome:
            return rule(*crosses)

        with progress_bar("Predicting", total, self.runner.progress) as advance:
            for chunk in spans(len(tests), size):
                crosses = kernel_matrices(self.net, tests[chunk], self.data.x, self.kinds, quiet)
                tasks = [[each[at] for each in crosses] for at in spans(len(crosses[0]), _BLOCK)]
                for outcome in threads.map(apply, tasks, "Predicting"):
                    advance()
                    yield outcome

    def _shaped(self, means: Sequence[Array]) -> Array:
        mean = np.concatenate(means)
        if not np.isfinite(mean).all():
            raise FloatRangeError("The predicted mean overflows float64. Scale y or x_test down.")
        return mean.reshape(len(mean), *self.data.target_shape)


def _marginals(mean: Array, left: Array, right: Array) -> tuple[Array, Array]:
    return mean, np.einsum("ij,ij->i", left, right)
