"""What every subject offers, and the subject that is a network of ours."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._finite.sampling import finite, kernels
from widelimit._finite.sampling.affine import has_ties, with_ties
from widelimit._finite.sampling.layerwise import kinks_after
from widelimit._finite.sampling.stack import as_stack
from widelimit._limit.kernels import distinct_points, kernel_diagonals, kernel_matrices, limit_size
from widelimit._limit.sampling import require_gaussian_limit, sample_gaussian
from widelimit._networks import MLP, Network, layers
from widelimit._networks.graph import Graph, Node, as_mlp, check_network, costs, lower, rescaling
from widelimit._networks.graph.patterns import affine_nodes, has_default_biases
from widelimit._networks.graph.rescaling import with_biases_following
from widelimit._support import checks, tasks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._torch.public import draw_module
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.tangent import sampled_tangent_kernels

Value = TypeVar("Value")
Rows = list[int] | NDArray[np.intp]


@dataclasses.dataclass(frozen=True, eq=False)
class Subject(abc.ABC):
    """The family's member of one width, with its checked inputs `x`."""

    net: Any
    x: NDArray[Any]
    runner: Runner

    @property
    def network(self) -> "NetworkSubject | None":
        """The subject with its graph. None for a family of PyTorch modules."""
        return None

    @property
    def limit(self) -> "NetworkSubject | None":
        """A network that has the limit's kernel, if that is known."""
        return self.network

    @property
    def steady(self) -> "NetworkSubject | None":
        """The subject as a network, if its variances are already those of the limit."""
        return self.network

    @property
    def widens_as_steady(self) -> bool:
        """Whether a width means the same for the subject and for its `steady` network."""
        return True

    @abc.abstractmethod
    def fitting_width(self, width: int) -> int:
        """The least width from this one up that it can have."""

    @property
    @abc.abstractmethod
    def width(self) -> int | None:
        """That of the narrowest hidden layer, if there is one."""

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @abc.abstractmethod
    def at_width(self, width: int) -> Self: ...

    @abc.abstractmethod
    def with_tests(self, x_test: ArrayLike) -> tuple[Self, NDArray[Any]]:
        """The subject as it is trained, and `x_test` in the form of that one's `x`."""

    @property
    @abc.abstractmethod
    def module_maker(self) -> Callable[[], Any]:
        """What draws a new PyTorch module in float64, from the global generators. It pickles."""

    @abc.abstractmethod
    def draw(self, what: str, draws: int, stream: np.random.SeedSequence) -> Array:
        """The "outputs" of independent networks, or their kernels, "nngp" or "ntk"."""

    @property
    def as_given(self) -> NDArray[Any]:
        """`x` in the shape that the user gave it."""
        return self.x

    def on_rows(self, rows: Rows) -> Self:
        return dataclasses.replace(self, x=self.x[rows])


def network_subject(net: Any, x: ArrayLike, runner: Runner) -> "NetworkSubject":
    """For a question that needs the limit. A plain stack becomes the `MLP` that it is."""
    check_network(net)
    x = checks.inputs(x)
    subject = NetworkSubject(net, x, runner, x.shape[1:])
    is_uniform = len({node.op.parameterization for node in affine_nodes(subject.graph)}) == 1
    if subject.stack and is_uniform and not isinstance(net, MLP):
        return dataclasses.replace(subject, net=subject.stack, x=subject.flat)
    return subject


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkSubject(Subject):
    """A network with a graph. What is computed of its limit is kept, also for other widths."""

    net: Network
    given_shape: tuple[int, ...]  # Of one input, before a plain stack's were flattened.
    _kept: dict[tuple[Hashable, ...], Any] = dataclasses.field(default_factory=dict)

    @property
    def network(self) -> Self:
        return self

    @functools.cached_property
    def graph(self) -> Graph[Node]:
        return lower(self.net, self.x.shape[1:])

    @functools.cached_property
    def stack(self) -> MLP | None:
        """The `MLP` that the network is on the rows of `flat`, if it is a plain stack."""
        stack = as_mlp(self.graph)
        if stack and isinstance(self.net, MLP):  # Without a hidden layer its graph shows none.
            return dataclasses.replace(stack, activation=self.net.activation)
        return stack

    @property
    def as_given(self) -> Array:
        return self.x.reshape(-1, *self.given_shape)

    @property
    def flat(self) -> Array:
        return self.x.reshape(len(self.x), -1)

    @property
    def width(self) -> int | None:
        return min(filter(None, rescaling.hidden_widths(self.graph)), default=None)

    @property
    def outputs(self) -> int:
        return self.graph.last.channels

    @property
    def is_uneven(self) -> bool:
        """A plain stack of unequal layers is not among the networks of `at_width`."""
        return self.stack is not None and len(set(self.stack.hidden)) > 1

    def fitting_width(self, width: int) -> int:
        return width if self.stack else rescaling.next_fitting_width(self.net, self.graph, width)

    def at_width(self, width: int) -> Self:
        """In a plain stack every hidden layer gets it. Otherwise the others keep proportion."""
        resize = rescaling.with_common_width if self.stack else rescaling.with_width
        return self.resized(resize(self.net, self.graph, width))

    def resized(self, net: Network) -> Self:
        """`net` differs from the subject's in its widths alone."""
        has_joins = any(isinstance(node.op, layers.Join) for node in self.graph.nodes)
        kept = {} if has_joins or has_default_biases(self.graph) else self._kept
        return dataclasses.replace(self, net=with_biases_following(net, self.graph), _kept=kept)

    def with_net(self, net: Network) -> Self:
        return dataclasses.replace(self, net=net, _kept={})

    def on_rows(self, rows: Rows) -> Self:
        kept = {key: each[..., rows] for key, each in self._kept.items() if key[0] == "by row"}
        some = dataclasses.replace(self, x=self.x[rows], _kept=kept)
        if ("kernel",) in self._kept:
            first = np.unique(some.distinct[1], return_index=True)[1]
            kept["kernel",] = self.kernel_at(np.array(rows)[first])
        return some

    def with_tests(self, x_test: ArrayLike) -> tuple[Self, Array]:
        tests = checks.inputs_like(x_test, "x_test", self.as_given)
        return self, tests.reshape(-1, *self.x.shape[1:])

    def once(self, compute: Callable[[], Value], *key: Hashable) -> Value:
        """Other widths share the result, so `key` must hold any width that it depends on.

        If it begins with "by row", the result's last axis has the rows, and subsets share it too.
        """
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    @functools.cached_property
    def distinct(self) -> tuple[Array, NDArray[np.intp]]:
        """The rows whose outputs can differ, and for each row of `x` its place among them."""
        return distinct_points(self.graph, self.x)

    @property
    def distinct_kernel(self) -> Array:
        """K, the covariance of an output in the limit, between the `distinct` rows."""
        arguments = self.net, self.distinct[0], None, ("nngp",), self.runner
        return self.once(lambda: kernel_matrices(*arguments)[0], "kernel")

    def kernel_at(self, rows: Rows) -> Array:
        places = self.distinct[1][rows]
        return self.distinct_kernel[np.ix_(places, places)]

    @property
    def variances(self) -> Array:
        """The diagonal of K at every row, which any number of rows can afford."""
        arguments = self.net, self.x, ("nngp",), self.runner
        return self.once(lambda: kernel_diagonals(*arguments)[0], "by row", "variances")

    @property
    def size(self) -> float:
        """The root mean square norm of the limit, √(outputs · tr K)."""
        return limit_size(self.variances, self.outputs)

    @property
    def spectrum(self) -> Array:
        """The eigenvalues of a K that is not 0, as shares of its trace, largest first."""

        def shares() -> Array:
            roots = np.sqrt(np.bincount(self.distinct[1]))
            kernel = self.distinct_kernel / self.variances.max() * np.outer(roots, roots)
            with one_blas_thread():
                values = np.maximum(interruptibly(np.linalg.eigvalsh, kernel)[::-1], 0)
            return values / values.sum()

        return self.once(shares, "spectrum")

    def draw_limit(self, draws: int, stream: np.random.SeedSequence) -> Array:
        require_gaussian_limit(self.graph)
        shape, count = (draws, len(self.x), self.outputs), len(self.distinct[0])
        tasks.require_feasible(shape, costs.product(count, count, self.outputs), self.runner)
        require_memory(32.0 * count**2, f"Factoring the kernel of {count:,} inputs", "Use fewer.")
        kernel, copies = self.distinct_kernel.copy(), self.distinct[1]
        return sample_gaussian(kernel, kernel.diagonal(), shape, copies, stream, self.runner)

    @property
    def module_maker(self) -> Callable[[], Any]:
        return functools.partial(_module, self.graph, self.x.shape[1:])

    def draw(self, what: str, draws: int, stream: np.random.SeedSequence) -> Array:
        if what != "ntk":
            sampler = finite.sample_outputs if what == "outputs" else kernels.last_covariances
            return sampler(self.graph, self.x, draws, stream, self.runner)
        if stack := as_stack(self.graph):
            return kernels.stack_tangent_kernels(stack, self.x, draws, stream, self.runner)
        distinct, copies = self.distinct
        if has_repeats := len(distinct) < len(self.x):
            tasks.require_room_for_kernels(2 * draws, len(self.x))
        tangents = sampled_tangent_kernels(self.module_maker, distinct, draws, stream, self.runner)
        return tangents[:, copies[:, None], copies] if has_repeats else tangents


def _module(graph: Graph[Node], shape: tuple[int, ...]) -> Any:
    seed = import_torch().randint(2**62, (2,)).tolist()
    module = draw_module(graph, shape, np.random.default_rng(seed))
    for index, layer in enumerate(module.layers, 1):
        if has_ties(graph.nodes[index]):
            layer.register_forward_hook(functools.partial(_with_ties, graph, index))
    return module


def _with_ties(graph: Graph[Node], index: int, _layer: Any, inputs: tuple, outputs: Any) -> Any:
    kinks = kinks_after(graph, index)
    return with_ties(outputs[None], inputs[0][None], graph.nodes[index], kinks)[0]
