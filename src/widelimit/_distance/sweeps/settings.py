"""The settings that identify a sweep's networks and inputs in its records."""

import hashlib

import numpy as np

from widelimit._distance.sweeps.journal import Record
from widelimit._finite.subject import Subject
from widelimit._networks import Network
from widelimit._networks.activations import BUILT_IN, Activation
from widelimit._networks.base import outline
from widelimit._networks.graph.rescaling import mean_variances, with_width
from widelimit._networks.layers import Nonlinearity
from widelimit._support.checks import Array
from widelimit._torch.running.model import CheckedModel

_REFERENCE_WIDTH = 2**20  # A network is identified at this width, since its own is replaced.


def own_depth(subject: Subject) -> int:
    """The number of activations. Any network but a plain stack counts at least one layer."""
    if not (network := subject.network):
        return 1
    return len(network.stack.hidden) if network.stack else len(_activations(network.net)) or 1


def network_settings(subject: Subject) -> Record:
    """The hashes are those of reprs, which are therefore a stored format."""
    net, x, network = subject.net, subject.x, subject.network
    inputs = {"rows": len(x), "features": x[0].size, "sha256": _digest(x)}
    if not network:
        with CheckedModel(net, x[:64]).example() as module:
            layout = repr((net, module, x.shape))
        layout += net._signature.fingerprint() if net._arguments else ""
        unknown = dict.fromkeys(("activation", "outputs", "weight_variance", "bias_variance"))
        return unknown | {"inputs": inputs, "network": hashlib.sha256(layout.encode()).hexdigest()}
    if stack := network.stack:
        names = ["outputs", "weight_variance", "bias_variance"]
        names += [] if stack.is_gaussian else ["weights", "biases"]
        spelled = stack.to_dict() | net.to_dict()  # An MLP's are stored as it was given them.
        kept = {name: spelled[name] for name in names}
        return {"activation": _identified(stack.activation)} | kept | {"inputs": inputs}
    weight_variance, bias_variance = mean_variances(net)
    reference = with_width(net, network.graph, network.fitting_width(_REFERENCE_WIDTH))
    return {
        "activation": ", ".join(map(_identified, dict.fromkeys(_activations(net)))),
        "outputs": network.outputs,
        "weight_variance": weight_variance,
        "bias_variance": bias_variance,
        "inputs": inputs,
        "network": hashlib.sha256(repr((reference, x.shape)).encode()).hexdigest(),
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
