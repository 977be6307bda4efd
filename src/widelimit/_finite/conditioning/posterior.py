"""Bayesian regression with a finite network."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._finite.conditioning.choice import METHODS, Method, solve
from widelimit._finite.conditioning.first_order import FirstOrder, widened
from widelimit._finite.conditioning.hmc import Chains
from widelimit._finite.conditioning.likelihood import layer_variances
from widelimit._finite.conditioning.results import (
    Diagnostics,
    Evidence,
    FinitePrediction,
    LogEvidence,
    Moments,
    PosteriorDistance,
    Tests,
    posterior_kind,
    worst,
)
from widelimit._finite.conditioning.sensitivity import posterior_spreads
from widelimit._finite.subject import network_subject
from widelimit._limit.inference import Posterior, Prediction
from widelimit._limit.inference.gaussian_process import conditioned
from widelimit._limit.inference.training import training_set
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import MLP, Network
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, ResourceError, warn_accuracy
from widelimit._support.jackknife import length_interval
from widelimit._support.parallel import Runner, spans
from widelimit._support.results import Result
from widelimit._support.streams import Seed, root_stream

MAX_ROWS = 4000
_LEAST_NOISE = 1e-10  # Of the kernel's trace. Below it rounding shows in the likelihood.
_LARGEST_TARGET = 1e7  # In deviations of the noise. Beyond it float64 loses the likelihood.
_MOST_TESTS = 1024  # In one block.
_VARIANCE_RANGE = 1e60  # Fourth powers of variances must stay within float64.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FinitePosterior(Result):
    """A finite network given its training data, as `finite_posterior` returns it.

    Attributes
    ----------
    net, noise_variance
        As given.
    method
        "first_order", "importance" or "hmc". With no hidden layer it is "exact".
    converged
        Whether the method passed its checks. If not, every result comes with an `AccuracyWarning`.
    draws
        The number of networks that predictions average over. 0 for "first_order".
    r_hat
        For "hmc", the rank-normalised split R̂ of the log likelihood. It must be under 1.05.
    effective_samples
        For "hmc", its bulk effective sample size, which must be at least 100. For "importance",
        (Σ weights)² / Σ weights², which must be at least 200.
    expansion_parameter
        For "first_order", roughly the size of the terms left out over those kept. At most 1.
    limit
        The `Posterior` of the infinitely wide network.
    """

    net: Network
    noise_variance: float
    method: str
    converged: bool
    draws: int
    r_hat: float | None
    effective_samples: float | None
    expansion_parameter: float | None
    limit: Posterior
    _problem: FirstOrder
    _method: Method
    _runner: Runner  # Without the executor, which would not pickle.
    _evidence: dict[float, Evidence] = dataclasses.field(default_factory=dict)  # By effort.

    def predict(
        self,
        x_test: ArrayLike,
        *,
        workers: int | None = None,
        executor: Any = None,
        progress: bool = False,
    ) -> FinitePrediction:
        """The mean and variance at `x_test`, with their standard errors."""
        runner = Runner(workers, executor, progress)
        limit, tests = self._limit_at(x_test, runner)
        found = [self._method.moments(block, runner) for block in _blocks(self._method, tests)]
        moments, diagnostics = zip(*found, strict=True)
        joined = (np.concatenate(each) for each in zip(*moments, strict=True))
        fields = Moments(*(each.reshape(limit.mean.shape) for each in joined))._asdict()
        return FinitePrediction(**fields, limit=limit, **self._verdict(worst(*diagnostics)))

    def distance(
        self,
        x_test: ArrayLike,
        *,
        confidence: float = 0.99,
        workers: int | None = None,
        executor: Any = None,
        progress: bool = False,
    ) -> PosteriorDistance:
        """W₂ from the limit's posterior at each row of `x_test`, with intervals at `confidence`."""
        confidence = checks.real(confidence, "confidence", above=0, below=1)
        runner = Runner(workers, executor, progress)
        limit, tests = self._limit_at(x_test, runner)
        rows, overall, diagnostics = relative_distances(self._method, tests, confidence, runner)
        parameter = self.expansion_parameter or 0.0
        rows, overall = widened(rows, parameter), widened(overall, parameter)
        value, least, most = (rows * tests.deviation).reshape(3, *limit.mean.shape)
        of_rms, of_values = posterior_spreads(self._problem, tests.x, runner)
        overall[1:] = of_rms.ends(overall[1], overall[2], confidence)
        ends = of_values.ends(least.ravel(), most.ravel(), confidence)
        least, most = (each.reshape(value.shape) for each in ends)
        verdict, is_expansion = self._verdict(diagnostics), self.expansion_parameter is not None
        return PosteriorDistance(
            value=value,
            lower=least,
            upper=most,
            relative=rows[0].reshape(limit.mean.shape),
            limit_deviation=tests.deviation[:, 0],
            rms=float(overall[0]),
            rms_lower=float(overall[1]),
            rms_upper=float(overall[2]),
            kind=posterior_kind(overall[1], overall[2], is_expansion, verdict["converged"]),
            confidence=confidence,
            **verdict,
        )

    def evidence(
        self,
        *,
        effort: float | None = None,
        workers: int | None = None,
        executor: Any = None,
        progress: bool = False,
    ) -> LogEvidence:
        """log p(y) with its error. It is computed when first asked for, and then kept.

        After "hmc" that takes about as long as the chains did. `effort` is by default that of the
        fit, and has no effect after "importance", whose weights already give the evidence.
        """
        effort = self._problem.effort if effort is None else checked_effort(effort)
        runner = Runner(workers, executor, progress)
        if effort not in self._evidence:
            self._evidence[effort] = self._method.evidence(effort, runner)
        if caveat := self._evidence[effort].caveat:
            warn_accuracy(caveat)
        return self._described(self._evidence[effort])

    @property
    def log_evidence(self) -> float:
        """The `value` of `evidence`."""
        return self.evidence(workers=self._runner.workers, progress=self._runner.progress).value

    @property
    def log_evidence_standard_error(self) -> float:
        """The `standard_error` of `evidence`."""
        runner = self._runner
        return self.evidence(workers=runner.workers, progress=runner.progress).standard_error

    def to_dict(self) -> dict[str, Any]:
        """The public fields as plain Python values. "evidence" is None until it is asked for."""
        best = self._described(self._evidence[max(self._evidence)]) if self._evidence else None
        return super().to_dict() | {"evidence": best.to_dict() if best else None}

    def __repr__(self) -> str:
        found = self._method.diagnostics._asdict().items()
        shown = "".join(f", {name}={value:.4g}" for name, value in found if value is not None)
        return (
            f"FinitePosterior(net={self.net!r}, noise_variance={self.noise_variance:g}, "
            f"method={self.method!r}, converged={self.converged}, draws={self.draws}{shown})"
        )

    def _limit_at(self, x_test: ArrayLike, runner: Runner) -> tuple[Prediction, Tests]:
        predictor = self.limit._predictor(runner)
        x = predictor.checked(x_test)
        _require_moderate(self._problem.net, x, "x_test")
        limit = predictor.predict(x, self.limit._rule, full_covariance=False)
        mean, deviation = limit.mean.reshape(len(x), -1), np.sqrt(limit.variance)[:, None]
        return limit, Tests(x.reshape(len(x), -1), mean, deviation)

    def _verdict(self, at_tests: Diagnostics) -> dict[str, Any]:
        found = worst(at_tests, self._method.diagnostics)
        if caveat := self._method.caveat(found):
            warn_accuracy(caveat)
        return {
            "method": self.method,
            "converged": not caveat,
            "r_hat": found.r_hat,
            "effective_samples": found.effective_samples,
        }

    def _described(self, evidence: Evidence) -> LogEvidence:
        return LogEvidence(
            value=self.limit.log_marginal_likelihood + evidence.shift,
            standard_error=evidence.standard_error,
            limit=self.limit.log_marginal_likelihood,
            method="tempering" if isinstance(self._method, Chains) else self.method,
            converged=not evidence.caveat,
        )


def finite_posterior(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    *,
    noise_variance: float,
    method: str = "auto",
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> FinitePosterior:
    """The Bayesian posterior of a network at its own width, for y = f(x) + Gaussian noise.

    Given its hidden layers, the network is a Gaussian process with a random kernel A. So the
    posterior mixes those processes' posteriors, each weighted by N(y; 0, A + noise_variance I).

    Parameters
    ----------
    net
        An `MLP` with Gaussian weights, or a `Sequential` that is a plain stack. It is given one
        output for each target, whatever its own number.
    x
        Shape (inputs, features), with at most 4000 distinct inputs.
    y
        Shape (inputs,), or (inputs, targets) for targets that share the hidden layers.
    noise_variance
        The variance of the observation noise: absolute, in the squared units of `y`. Above 0.
    method
        "first_order" corrects the limit to order 1/width. "importance" weights networks from the
        prior. "hmc" is Hamiltonian Monte Carlo on the hidden weights. "auto" chooses among them.
    effort
        Scales the amount of sampling. At 1, that takes up to about a minute on two cores.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and progress bars.
    """
    data, runner = training_set(net, x, y), Runner(workers, executor, progress)
    noise_variance = checks.real(noise_variance, "noise_variance", minimum=0)
    method, effort = checks.one_of(method, "method", METHODS), checked_effort(effort)
    stream, mlp = root_stream(rng), network_subject(net, data.x, runner).stack
    if not mlp or not mlp.is_gaussian:
        raise NotCoveredError(
            "finite_posterior needs an MLP, or a plain stack of Dense layers, whose weights and "
            "biases are Gaussian. For any other network, posterior gives the infinite limit."
        )
    if len(data.x) > MAX_ROWS:
        raise ResourceError(
            f"x has {len(data.x):,} distinct rows, and finite_posterior takes at most "
            f"{MAX_ROWS:,}. Give it a random subset of them."
        )
    data.require_room(5)
    _require_moderate(mlp, data.x, "x")
    (kernel,) = kernel_matrices(net, data.x, None, ("nngp",), runner)
    least = _LEAST_NOISE * float(kernel.diagonal() @ data.counts)
    if noise_variance <= least:
        raise NotCoveredError(
            f"noise_variance={noise_variance:g} is too small: a finite network's kernel may be "
            f"singular, so its likelihood needs noise. Give at least {2 * least or 1e-10:.1g}."
        )
    if np.abs(data.means).max() > _LARGEST_TARGET * math.sqrt(noise_variance):
        raise FloatRangeError(
            f"y is over {_LARGEST_TARGET:g} deviations of the noise, where float64 no longer "
            "resolves the likelihood. Standardise y, or raise noise_variance."
        )
    limit = conditioned(net, "nngp", kernel.copy(), data, noise_variance, runner)
    noise = (noise_variance + limit.regularization) / data.counts
    seed = int(stream.spawn(1)[0].generate_state(1, np.uint64)[0])
    problem = FirstOrder(mlp, data.x.reshape(len(data.x), -1), data.means, noise, effort, seed)
    method, solved = solve(problem, kernel, method, stream, runner)
    if caveat := solved.caveat(solved.diagnostics):
        warn_accuracy(caveat)
    return FinitePosterior(
        net=net,
        noise_variance=noise_variance,
        method=method,
        converged=not caveat,
        draws=solved.networks,
        **solved.diagnostics._asdict(),
        limit=limit,
        _problem=problem,
        _method=solved,
        _runner=dataclasses.replace(runner, executor=None),
    )


def relative_distances(
    method: Method, tests: Tests, confidence: float, runner: Runner
) -> tuple[Array, Array, Diagnostics]:
    """The estimate and its limits: at each test and target, and for their root mean square."""
    rows, total, diagnostics = [], np.zeros(1), []
    for block in _blocks(method, tests):
        displacements, found = method.displacements(block, runner)
        products = displacements @ displacements.mT
        rows.append(length_interval(products, method.chains, confidence))
        total = total + products.sum(axis=(0, 1))
        diagnostics.append(found)
    uncertain = max(np.count_nonzero(tests.deviation), 1) * tests.mean.shape[1]
    overall = length_interval(total / uncertain, method.chains, confidence)
    return np.concatenate(rows, axis=1), np.array(overall), worst(*diagnostics)


def _blocks(method: Method, tests: Tests) -> list[Tests]:
    size = min(method.block, _MOST_TESTS)
    return [Tests(*(each[span] for each in tests)) for span in spans(len(tests.x), size)]


def _require_moderate(net: MLP, x: Array, name: str) -> None:
    with np.errstate(over="ignore"):
        first = net.weight_variances[0] * np.square(x.reshape(len(x), -1)).mean(axis=1)
    first = np.minimum(first + net.bias_variances[0], 2 * _VARIANCE_RANGE)
    variances = layer_variances(net, first)
    if (np.abs(np.log(variances[variances > 0])) > math.log(_VARIANCE_RANGE)).any():
        raise FloatRangeError(
            f"On {name}, a layer's variance is above {_VARIANCE_RANGE:g} or below its inverse. "
            f"Standardise {name}, or use critical_weight_variance."
        )
