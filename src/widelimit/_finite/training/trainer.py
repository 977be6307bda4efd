"""How a subject's networks are trained, and what they are compared with."""

import dataclasses
import functools

import numpy as np

from widelimit._finite.sampling.stack import as_stack
from widelimit._finite.subject import Subject
from widelimit._finite.training.descent import Descent, require_in_range
from widelimit._finite.training.limit import Starts, limit_tangent, trained_limit
from widelimit._finite.training.modules import Architecture, Modules
from widelimit._finite.training.runs import Ensemble, Recorder
from widelimit._finite.training.stacks import Stacks
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly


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
        return Architecture.of(self.subject.module_maker, self.subject.x)

    @functools.cached_property
    def _tangent(self) -> Array:
        """On the rows for a limit, whose outputs are alike, and otherwise between all outputs."""
        if network := self.subject.network:
            return limit_tangent(network)
        tangent = self._architecture.mean_tangent(self.subject.x)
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

    def comparison(self, descent: Descent) -> tuple[Recorder, Starts | None]:
        if network := self.subject.network:
            limit = trained_limit(network, self._tangent, descent)
            return Recorder(descent, limit, limit.tangent), Starts.of(network.graph, descent, limit)
        blocks = self._tangent.reshape(*descent.y.shape * 2)
        return Recorder(
            descent, None, np.trace(blocks, axis1=1, axis2=3) / descent.y.shape[1]
        ), None
