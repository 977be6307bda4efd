"""The base of models that have no graph, so that sampling is all that can be done with them."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.parallel import Runner
from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True)
class SampledModel(Result, abc.ABC):
    """Each method checks `x` itself, since only the model knows its layout."""

    _has_no_limit: ClassVar[bool] = True  # For `check_network`, which cannot import this class.

    @abc.abstractmethod
    def _outputs(self, x: Any, draws: int, stream: np.random.SeedSequence, runner: Runner) -> Array:
        """What `sample` returns."""

    @abc.abstractmethod
    def _covariances(
        self, x: Any, draws: int, stream: np.random.SeedSequence, runner: Runner
    ) -> Array:
        """What `sample_kernels` returns for "nngp"."""

    @abc.abstractmethod
    def _tangent_kernels(
        self, x: Any, draws: int, stream: np.random.SeedSequence, runner: Runner
    ) -> Array:
        """What `sample_kernels` returns for "ntk"."""
