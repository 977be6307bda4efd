"""The networks of a sweep, and the settings that identify them in its records."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from widelimit._distance.sweeps.journal import Record
from widelimit._networks import MLP, Network
from widelimit._networks.activations import BUILT_IN, Activation
from widelimit._networks.base import outline
from widelimit._networks.graph import lower
from widelimit._networks.graph.rescaling import mean_variances, next_fitting_width, with_width
from widelimit._networks.layers import Nonlinearity
from widelimit._support.checks import Array
from widelimit._torch import TorchModel

_REFERENCE_WIDTH = 2**20  # A network is identified at this width, since its own is replaced.


def resized(net: Any, x: Array, width: int, depth: int) -> Any:
    if isinstance(net, TorchModel):
        return dataclasses.replace(net, width=width)
    if isinstance(net, MLP):
        return dataclasses.replace(net, hidden=(width,) * depth, trainable=True)
    return with_width(net, lower(net, x.shape[1:]), width)


def own_depth(net: Network | TorchModel) -> int:
    """The number of activations. Any network but an MLP counts at least one layer."""
    if isinstance(net, MLP):
        return len(net.hidden)
    return 1 if isinstance(net, TorchModel) else len(_activations(net)) or 1


def network_settings(net: Network | TorchModel, x: Array) -> Record:
    inputs = {"rows": len(x), "features": x[0].size, "sha256": _digest(x)}
    if isinstance(net, TorchModel):
        with net._trial(x[:64]) as (module, _):
            layout = repr((net, module, x.shape))
        unknown = dict.fromkeys(("activation", "outputs", "weight_variance", "bias_variance"))
        return unknown | {"inputs": inputs, "network": hashlib.sha256(layout.encode()).hexdigest()}
    if isinstance(net, MLP):
        names = ["outputs", "weight_variance", "bias_variance"]
        names += [] if net.is_gaussian else ["weights", "biases"]
        kept = {name: net.to_dict()[name] for name in names}
        return {"activation": _identified(net.activation)} | kept | {"inputs": inputs}
    graph, (weight_variance, bias_variance) = lower(net, x.shape[1:]), mean_variances(net)
    layout = repr((resized(net, x, next_fitting_width(net, graph, _REFERENCE_WIDTH), 0), x.shape))
    return {
        "activation": ", ".join(map(_identified, dict.fromkeys(_activations(net)))),
        "outputs": graph.last.channels,
        "weight_variance": weight_variance,
        "bias_variance": bias_variance,
        "inputs": inputs,
        "network": hashlib.sha256(layout.encode()).hexdigest(),
    }


def _digest(values: Array) -> str:
    return hashlib.sha256((values + 0.0).astype("<f8").tobytes()).hexdigest()


def _activations(net: Network) -> list[Activation]:
    return [each.activation for each in outline(net._as_layers()) if isinstance(each, Nonlinearity)]


def _identified(f: Activation) -> str:
    if f.name in BUILT_IN:
        return str(f)
    values = f(np.linspace(-6, 6, 97)).astype(np.float32).astype(float)  # Names need not differ.
    return f"{f} {_digest(np.append(values, f.lipschitz or -1))[:16]}"
