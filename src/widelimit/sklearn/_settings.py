"""The parameters that the kernel and the estimators have in common."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.inference.choice import VARIANCES
from widelimit._limit.inference.tuning import at_depth, plain_stack
from widelimit._networks import MLP, Network
from widelimit._networks.activations import Activation, as_activation
from widelimit._networks.graph import check_network
from widelimit._networks.graph.rescaling import mean_variances
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError

_DEFAULT_NET = MLP([256, 256], weight_variance=2.0, bias_variance=0.1)


class NetworkParameters:
    net: Network | None
    image_shape: tuple[int, int, int] | None
    depth: int | None = None  # Pickles of version 1.0 have neither.
    activation: str | Activation | None = None

    def _architecture(self) -> Network:
        """`net`, with the given `depth` and `activation`."""
        net = _DEFAULT_NET if self.net is None else self.net
        check_network(net)
        if self.depth is None and self.activation is None:
            return net
        if not (stack := plain_stack(net)):
            raise InputError(
                "depth and activation need an MLP, or the same plain stack of layers. For other "
                "networks, search over net."
            )
        if self.depth is not None:
            stack = at_depth(stack, self.depth, "depth")
        return dataclasses.replace(
            stack, activation=as_activation(self.activation or stack.activation)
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
