"""The two things that can be trained: a network, which has a limit, and a `TorchModel`."""

import abc
import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._finite.sampling.public import _module
from widelimit._finite.sampling.stack import as_stack
from widelimit._finite.training.descent import Descent, require_in_range
from widelimit._finite.training.limit import Starts, limit_sharpness, trained_limit
from widelimit._finite.training.modules import Architecture, Modules
from widelimit._finite.training.runs import Ensemble, Recorder
from widelimit._finite.training.stacks import Stacks
from widelimit._limit.sampling import require_gaussian_limit
from widelimit._networks import Network
from widelimit._networks.graph import Graph, Node, as_mlp, check_network, lower
from widelimit._networks.graph.default_biases import with_biases_following
from widelimit._networks.graph.rescaling import hidden_widths, with_common_width, with_width
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner
from widelimit._torch import TorchModel
from widelimit._torch.running import calls


class Subject(abc.ABC):
    """An architecture at one width, with its checked training rows `x`."""

    x: NDArray[Any]
    kernel_name: str  # For messages: the NTK that `sharpness` comes from.

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @property
    @abc.abstractmethod
    def width(self) -> int | None:
        """That of the narrowest hidden layer, if there is one."""

    @property
    def has_unequal_stack(self) -> bool:
        """Then it is not among the networks of `at_width`, whose hidden layers are all equal."""
        return False

    @property
    @abc.abstractmethod
    def sharpness(self) -> float:
        """The greatest curvature of the loss at the start, which limits the learning rate."""

    @abc.abstractmethod
    def at_width(self, width: int) -> "Subject": ...

    @abc.abstractmethod
    def checked_tests(self, x_test: Any) -> NDArray[Any]: ...

    @abc.abstractmethod
    def ensemble(self, descent: Descent) -> Ensemble: ...

    @abc.abstractmethod
    def comparison(self, descent: Descent) -> tuple[Recorder, Starts | None]: ...


def as_subject(net: Any, x: Any, runner: Runner) -> Subject:
    if isinstance(net, TorchModel):
        with net._trial(x) as (_, x):
            return _Model(net, x)
    check_network(net)
    subject = _Network(net, checks.inputs(x), runner)
    require_gaussian_limit(subject.graph)
    return subject


@dataclasses.dataclass(frozen=True)
class _Network(Subject):
    net: Network
    x: Array
    runner: Runner
    kernel_name = "the limit's NTK"

    @functools.cached_property
    def graph(self) -> Graph[Node]:
        return lower(self.net, self.x.shape[1:])

    @property
    def outputs(self) -> int:
        return self.graph.last.channels

    @property
    def width(self) -> int | None:
        return min(filter(None, hidden_widths(self.graph)), default=None)

    @functools.cached_property
    def sharpness(self) -> float:
        return limit_sharpness(self.net, self.x, self.outputs, self.runner)

    @property
    def has_unequal_stack(self) -> bool:
        return bool(as_mlp(self.graph)) and len({*filter(None, hidden_widths(self.graph))}) > 1

    def at_width(self, width: int) -> Subject:
        resize = with_common_width if as_mlp(self.graph) else with_width
        net = with_biases_following(resize(self.net, self.graph, width), self.graph)
        return dataclasses.replace(self, net=net)

    def checked_tests(self, x_test: Any) -> Array:
        return checks.inputs_like(x_test, "x_test", self.x)

    def ensemble(self, descent: Descent) -> Ensemble:
        if stack := as_stack(self.graph):
            return Stacks(stack, descent)
        build = functools.partial(_module, self.graph, self.x.shape[1:])
        return Modules(Architecture.of(build, self.x), descent)

    def comparison(self, descent: Descent) -> tuple[Recorder, Starts]:
        limit = trained_limit(self.net, descent, self.runner)
        return Recorder(descent, limit, limit.tangent), Starts.of(self.net, descent, limit)


@dataclasses.dataclass(frozen=True)
class _Model(Subject):
    model: TorchModel
    x: NDArray[Any]
    kernel_name = "the model's mean NTK"

    @functools.cached_property
    def architecture(self) -> Architecture:
        return Architecture.of(self.model._module, self.x)

    @functools.cached_property
    def mean_tangent(self) -> Array:
        tangent = self.architecture.mean_tangent(self.x)
        require_in_range(tangent)
        return tangent

    @property
    def outputs(self) -> int:
        return self.architecture.plan.outputs

    @property
    def width(self) -> int:
        return self.model.width

    @functools.cached_property
    def sharpness(self) -> float:
        largest = interruptibly(np.linalg.eigvalsh, self.mean_tangent)[-1]
        return max(float(largest), 0) / len(self.mean_tangent)

    def at_width(self, width: int) -> Subject:
        return _Model(dataclasses.replace(self.model, width=width), self.x)

    def checked_tests(self, x_test: Any) -> NDArray[Any]:
        tests = calls.checked_inputs(x_test, "x_test")
        # Indices must stay integers and features must be floats, but nothing is rounded.
        with np.errstate(invalid="ignore"):
            alike = tests.astype(self.x.dtype)
        return alike if (alike == tests).all() else tests

    def ensemble(self, descent: Descent) -> Ensemble:
        return Modules(self.architecture, descent)

    def comparison(self, descent: Descent) -> tuple[Recorder, None]:
        blocks = self.mean_tangent.reshape(*descent.y.shape * 2)
        return Recorder(descent, None, np.trace(blocks, axis1=1, axis2=3) / self.outputs), None
