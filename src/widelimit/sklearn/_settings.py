"""Reads the parameters that the kernel and the estimators have in common."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.inference.tuning import at_depth
from widelimit._networks import MLP, Network
from widelimit._networks.graph import check_network
from widelimit._networks.graph.rescaling import mean_variances
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError

_DEFAULT_NET = MLP([256, 256], weight_variance=2.0, bias_variance=0.1)


def architecture(owner: Any) -> Network:
    """The owner's `net`, with its `depth` and its `activation`."""
    net = _DEFAULT_NET if owner.net is None else owner.net
    check_network(net)
    if owner.depth is None and owner.activation is None:
        return net
    if not isinstance(net, MLP):
        raise InputError("depth and activation need an MLP. For other networks, search over net.")
    if owner.depth is not None:
        net = at_depth(net, owner.depth, "depth")
    return dataclasses.replace(net, activation=owner.activation or net.activation)


def variances(owner: Any) -> dict[str, float]:
    own = mean_variances(architecture(owner))
    given = {"weight_variance": owner.weight_variance, "bias_variance": owner.bias_variance}
    return {
        name: default if value is None else checks.real(value, name, minimum=0)
        for (name, value), default in zip(given.items(), own, strict=True)
    }


def shaped_inputs(X: ArrayLike, image_shape: tuple[int, int, int] | None) -> Array:
    x = checks.inputs(X, "X")
    if image_shape is None:
        return x
    if np.shape(image_shape) != (3,) or np.prod(image_shape) != x[0].size:
        raise InputError(
            f"image_shape must be (rows, columns, channels), with the {x[0].size} values of a row "
            f"of X; got {image_shape!r}."
        )
    return x.reshape(len(x), *image_shape)
