"""Importance sampling: networks from the prior, weighted by their likelihood.

Only seeds are kept. The networks are drawn again for each prediction.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._finite.conditioning.mixtures import Batch, NetworkMixture, batch_size, tests_at_once
from widelimit._finite.conditioning.results import Diagnostics, Evidence, Moments, Tests
from widelimit._support.budget import Budget
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, spans
from widelimit.stored import stored_by_name

NETWORKS = Budget(nanoseconds=8e9, least=128, most=2**15, overrun=2)  # For one pass over them.
LEAST_EFFECTIVE = 200  # With fewer effective samples, the standard errors cannot be trusted.


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class ImportanceSample:
    likelihood: Likelihood
    batches: list[Batch]
    log_ratios: Array  # Each network's log likelihood, less the limit's.
    chains = 16

    @classmethod
    def draw(
        cls,
        likelihood: Likelihood,
        at_limit: float,
        networks: int,
        stream: np.random.SeedSequence,
        runner: Runner,
    ) -> "ImportanceSample":
        size = 64.0 * networks * likelihood.targets.shape[2]
        require_memory(size, f"The predictions of {networks:,} networks", "Lower the effort.")
        chunks = spans(networks, batch_size(likelihood))
        batches = [Batch(each.stop - each.start, stream.spawn(1)[0]) for each in chunks]
        logs = NetworkMixture.at(np.empty((0, 0)), likelihood, batches, runner).log_likelihoods
        return cls(likelihood, batches, logs - at_limit)

    @property
    def networks(self) -> int:
        return len(self.log_ratios)

    @property
    def effective_samples(self) -> float:
        return float(1 / np.square(special.softmax(self.log_ratios)).sum())

    @property
    def block(self) -> int:
        return tests_at_once(self.networks, self.likelihood)

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(effective_samples=self.effective_samples)

    def moments(self, tests: Tests, runner: Runner) -> tuple[Moments, Diagnostics]:
        mixture = NetworkMixture.at(tests.x, self.likelihood, self.batches, runner)
        weights = special.softmax(mixture.log_likelihoods)[:, None, None]

        def average(values: Array) -> tuple[Array, Array]:
            mean = (weights * values).sum(axis=0)
            return mean, np.hypot.reduce(weights * (values - mean), axis=0)

        mean, mean_error = average(mixture.means)
        variance, variance_error = average(mixture.second_moments(mean))
        return Moments(mean, variance, mean_error, variance_error), self.diagnostics

    def displacements(self, tests: Tests, runner: Runner) -> tuple[Array, Diagnostics]:
        mixture = NetworkMixture.at(tests.x, self.likelihood, self.batches, runner)
        weights = special.softmax(mixture.log_likelihoods)
        return mixture.displacements(tests, weights, self.chains, runner.workers), self.diagnostics

    def evidence(self, effort: float, runner: Runner) -> Evidence:
        shift = float(special.logsumexp(self.log_ratios)) - math.log(self.networks)
        error = math.sqrt(max(1 / self.effective_samples - 1 / self.networks, 0))
        return Evidence(shift, error, self.caveat(self.diagnostics))

    def caveat(self, diagnostics: Diagnostics) -> str | None:
        if self.effective_samples >= LEAST_EFFECTIVE:
            return None
        return (
            f"Importance sampling kept {self.effective_samples:.3g} effective samples of "
            f"{self.networks:,}, and needs {LEAST_EFFECTIVE}. The results and their "
            'errors may be far off. Use method="hmc".'
        )
