"""A network as a kernel for scikit-learn, and the parameters that our estimators share with it."""

import contextlib
import copy
import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.gaussian_process.kernels import Hyperparameter, Kernel

from widelimit._limit.families import Layout, Model, arranged, limit_of
from widelimit._limit.inference.choice import VARIANCES
from widelimit._limit.inference.tuning import at_depth, plain_stack
from widelimit._limit.kernels import kernel_diagonals, nngp, ntk
from widelimit._networks import MLP, Network
from widelimit._networks.activations import Activation, as_activation
from widelimit._networks.graph import as_mlp, lower
from widelimit._networks.graph.rescaling import mean_variances, with_variances
from widelimit._networks.layers import Flatten, Sequential
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit.stored import stored_by_name

_DEFAULT_NET = MLP([256, 256], weight_variance=2.0, bias_variance=0.1)
_KERNELS = {"nngp": nngp, "ntk": ntk}
_LOG_STEP = 2e-5  # Central differences then err by about 1e-10 × depth².


class NetworkParameters:
    net: Network | Model | None
    image_shape: tuple[int, int, int] | None
    depth: int | None = None  # Pickles of version 1.0 have neither.
    activation: str | Activation | None = None
    # A model that was read, the shape of its inputs, and its limit. Reading takes a while.
    _read: tuple[Model, Shape | None, tuple[Network, Layout]] | None = None

    def _network(self, x: Array | None = None) -> tuple[Network, Layout]:
        """`net`, or a model's limit on `x`. Without `x`, that on the inputs it last saw."""
        if not isinstance(self.net, Model):
            return limit_of(_DEFAULT_NET if self.net is None else self.net)
        if x is None and self.image_shape is not None:
            x = np.zeros((1, *self.image_shape))
        shape = None if x is None else x.shape[1:]
        if not self._read or self._read[0] is not self.net or shape not in (None, self._read[1]):
            self._read = self.net, shape, limit_of(self.net, x)
        return self._read[2]

    def _architecture(self) -> Network:
        """`net`, with the given `depth` and `activation`."""
        net, layout = self._network()
        if self.depth is None and self.activation is None:
            return net
        if not (stack := plain_stack(net)):
            raise InputError(
                "depth and activation need an MLP, or the same plain stack of layers. For other "
                "networks, search over net."
            )
        if self.depth is not None:
            stack = at_depth(stack, self.depth, "depth")
        stack = dataclasses.replace(
            stack, activation=as_activation(self.activation or stack.activation)
        )
        if self.image_shape is None:
            return stack
        with contextlib.suppress(InputError):  # It takes no images.
            if as_mlp(lower(net, layout[1].shape if layout else tuple(self.image_shape))):
                return Sequential(
                    Flatten(), dataclasses.replace(stack, input_features=None)._as_layers()
                )
        raise InputError(
            "With image_shape, depth and activation need a stack that begins with Flatten."
        )

    def _variances(self) -> dict[str, float]:
        """As given, or else the network's own."""
        variances = dict(zip(VARIANCES, mean_variances(self._architecture()), strict=True))
        for name in VARIANCES:
            if (given := getattr(self, name)) is not None:
                variances[name] = checks.real(given, name, minimum=0)
        return variances

    def _shaped(self, X: ArrayLike, name: str = "X") -> Array:
        x, shape = checks.inputs(X, name), self.image_shape
        if shape is None:
            return x
        if np.shape(shape) != (3,) or np.prod(shape) != x[0].size:
            raise InputError(
                f"image_shape must be (rows, columns, channels), with the {x[0].size} values of a "
                f"row of {name}; got {shape!r}."
            )
        return x.reshape(len(x), *shape)


@stored_by_name
class NetworkKernel(NetworkParameters, Kernel):
    """A network's kernel, for `GaussianProcessRegressor`, `SVC` and `KernelRidge`.

    Parameters
    ----------
    net
        An `MLP`, a `layers.Sequential`, or a `TorchModel` as for `nngp`. By default two ReLU
        layers, with variances 2 and 0.1.
    kernel
        "nngp" or "ntk".
    depth, activation
        The number of hidden layers and the activation, in place of those of a plain stack: an
        `MLP`, or a `Sequential` of the same layers.
    weight_variance, bias_variance
        The hyperparameters; by default those of `net`. If its layers differ, this is their mean,
        and they keep their proportions. A variance of 0 is not tuned.
    weight_variance_bounds, bias_variance_bounds
        (lowest, highest), or "fixed".
    image_shape
        (rows, columns, channels), to read each row of X as an image. For a `TorchModel`, the
        three are in the module's own order.
    workers
        The number of threads; by default, all usable cores.
    """

    def __init__(
        self,
        net: Network | Model | None = None,
        *,
        kernel: str = "nngp",
        depth: int | None = None,
        activation: str | Activation | None = None,
        weight_variance: float | None = None,
        bias_variance: float | None = None,
        weight_variance_bounds: tuple[float, float] | str = (1e-3, 1e2),
        bias_variance_bounds: tuple[float, float] | str = (1e-5, 1e2),
        image_shape: tuple[int, int, int] | None = None,
        workers: int | None = None,
    ) -> None:
        self.net = net
        self.kernel = kernel
        self.depth = depth
        self.activation = activation
        self.weight_variance = weight_variance
        self.bias_variance = bias_variance
        self.weight_variance_bounds = weight_variance_bounds
        self.bias_variance_bounds = bias_variance_bounds
        self.image_shape = image_shape
        self.workers = workers

    @property
    def hyperparameter_weight_variance(self) -> Hyperparameter:
        return self._hyperparameter("weight_variance")

    @property
    def hyperparameter_bias_variance(self) -> Hyperparameter:
        return self._hyperparameter("bias_variance")

    @property
    def theta(self) -> Array:
        """The logarithms of the variances that are tuned: the bias's, then the weights'."""
        return np.log([self._variances()[name] for name in self._tuned])

    @theta.setter
    def theta(self, theta: Array) -> None:
        self.set_params(**dict(zip(self._tuned, np.exp(theta).tolist(), strict=True)))

    @property
    def network(self) -> Network:
        """`net` with the present variances, such as those that a fit has tuned."""
        return with_variances(self._architecture(), *self._variances().values())

    def __call__(
        self, X: ArrayLike, Y: ArrayLike | None = None, eval_gradient: bool = False
    ) -> Any:
        """The kernel matrix, and with `eval_gradient` its derivatives in `theta`."""
        checks.same_order(Y, "Y", checks.column_names(X), "X")
        x, x2 = self._shaped(X), None if Y is None else self._shaped(Y, "Y")
        _, layout = self._network(x)
        inputs = arranged(layout, x, "X"), arranged(layout, x2, "Y")
        matrix = _KERNELS[self._kind](self.network, *inputs, workers=self.workers)
        if not eval_gradient:
            return matrix
        gradient = np.empty((*matrix.shape, self.n_dims))
        for index, step in enumerate(_LOG_STEP * np.eye(self.n_dims)):
            above = self.clone_with_theta(self.theta + step)(x, x2)
            below = self.clone_with_theta(self.theta - step)(x, x2)
            gradient[..., index] = (above - below) / (2 * _LOG_STEP)
        return matrix, gradient

    def diag(self, X: ArrayLike) -> Array:
        """The diagonal of ``self(X)``, without the rest."""
        x = self._shaped(X)
        x = arranged(self._network(x)[1], x)
        return kernel_diagonals(self.network, x, (self._kind,), Runner(self.workers))[0]

    def is_stationary(self) -> bool:
        return False

    def __repr__(self) -> str:
        net = self.net if isinstance(self.net, Model) and not self._read else self.network
        return f"NetworkKernel({net!r}, kernel={self.kernel!r})"

    def __sklearn_clone__(self) -> Self:
        """A fit clones its kernel at every step, and should not read a model each time."""
        return copy.copy(self)

    @property
    def _kind(self) -> str:
        return checks.one_of(self.kernel, "kernel", _KERNELS)

    @property
    def _tuned(self) -> list[str]:
        return [each.name for each in self.hyperparameters if not each.fixed]

    def _hyperparameter(self, name: str) -> Hyperparameter:
        bounds = getattr(self, f"{name}_bounds") if self._variances()[name] else "fixed"
        return Hyperparameter(name, "numeric", bounds)
