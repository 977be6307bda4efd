"""How a subject's networks are trained, and what they are compared with."""

import dataclasses
import functools
from typing import TypeAlias

import numpy as np

from widelimit._finite.sampling.stack import as_stack
from widelimit._finite.subject import Subject
from widelimit._finite.training.descent import Descent, require_in_range
from widelimit._finite.training.limit import Starts, TrainedLimit, trained_limit
from widelimit._finite.training.modules import Architecture, Modules
from widelimit._finite.training.runs import Recorder
from widelimit._finite.training.stacks import Stacks
from widelimit._limit.kernels import kernel_matrices
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory

# Independent finite networks of one architecture, on the data of one `Descent`. Their `records` are
# `Trained` ones if `trained`, and otherwise `Predictions`, each of some networks. `nanoseconds` is
# the rough cost of one network. It is never timed, so that a seed gives one result.
Ensemble: TypeAlias = Stacks | Modules


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The subject's rows are those to train on. Without a limit, its mean NTK stands for one."""

    subject: Subject
    _others: dict[int, "Trainer"] = dataclasses.field(default_factory=dict)

    @property
    def kernel_name(self) -> str:
        return "the limit's NTK" if self.subject.network else "the model's mean NTK"

    @functools.cached_property
    def _architecture(self) -> Architecture:
        return Architecture(self.subject.module_maker, self.subject.x)

    @functools.cached_property
    def _tangent(self) -> Array:
        """On the rows for a limit, whose outputs are alike, and otherwise between all outputs."""
        x = self.subject.x
        if network := self.subject.network:
            require_memory(48.0 * len(x) ** 2, f"Training on {len(x):,} inputs", "Train on fewer.")
            return kernel_matrices(network.net, x, None, ("ntk",), network.runner)[0]
        tangent = self._architecture.mean_tangent(x)
        require_in_range(tangent)
        return tangent

    @functools.cached_property
    def sharpness(self) -> float:
        """The greatest curvature of the loss at the start, which limits the learning rate."""
        largest = float(interruptibly(np.linalg.eigvalsh, self._tangent)[-1])
        return max(largest, 0) / (len(self.subject.x) * self.subject.outputs)

    def at_width(self, width: int) -> "Trainer":
        return self._others.setdefault(width, Trainer(self.subject.at_width(width)))

    def ensemble(self, descent: Descent) -> Ensemble:
        network = self.subject.network
        stack = as_stack(network.graph) if network else None
        return Stacks(stack, descent) if stack else Modules(self._architecture, descent)

    def limit(self, descent: Descent) -> TrainedLimit:
        assert self.subject.network
        return trained_limit(self.subject.network, self._tangent, descent)

    def comparison(self, descent: Descent) -> tuple[Recorder, Starts | None]:
        if network := self.subject.network:
            limit = self.limit(descent)
            return Recorder(descent, limit, self._tangent), Starts.of(network.graph, descent, limit)
        return Recorder(descent, None, descent.mean_over_outputs(self._tangent)), None
