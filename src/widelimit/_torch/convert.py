"""From a PyTorch module to a network."""

import logging
from typing import Any

from widelimit._networks import MLP, Network, layers
from widelimit._support.errors import InputError, import_extra
from widelimit._torch.parameters import likeliest_law
from widelimit._torch.reader import Reader


def from_torch(module: Any, *, quiet: bool = False) -> Network:
    """The network that a freshly initialised PyTorch module was drawn from.

    Each layer's ``weight_variance`` is its fan-in times the mean square of its weights, and its
    ``bias_variance`` the mean square of its biases, so any centred, independent initialisation is
    followed. What was measured and assumed goes to the logger "widelimit" as a warning, which
    Python prints on standard error by default.

    Parameters
    ----------
    module
        An ``nn.Sequential``, possibly nested, of Linear, Conv2d, AvgPool2d, AdaptiveAvgPool2d(1),
        Flatten, Identity, Dropout in evaluation mode, ReLU, LeakyReLU, Tanh, Sigmoid, GELU, SiLU,
        Softplus, ELU, Hardtanh and ReLU6.
    quiet
        Log nothing.

    Returns
    -------
    An `MLP`, with the law of the weights, if Linear layers alternate with one activation.
    Otherwise a `layers.Sequential`. It takes images with **channels last**: pass
    ``x.permute(0, 2, 3, 1)``.
    """
    nn = import_extra("torch", "torch").nn
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module; got a {type(module).__name__}.")
    reader = Reader(nn)
    reader.read(module)
    if not reader.weights:
        raise InputError("module has no weights. It needs a Linear or Conv2d layer.")
    net = _as_mlp(reader) or _as_sequential(reader)
    if not quiet:
        logging.getLogger("widelimit").warning("\n  ".join(["from_torch assumed:", *reader.notes]))
    return net


def _as_mlp(reader: Reader) -> MLP | None:
    dense = [layer for layer in reader.found[::2] if isinstance(layer, layers.Dense)]
    activations = {getattr(layer, "activation", None) for layer in reader.found[1::2]}
    if len(reader.found) != 2 * len(dense) - 1 or len(activations) > 1 or None in activations:
        return None
    weights, mixed = likeliest_law(reader.weights)
    biases, mixed_biases = likeliest_law(reader.biases, expected=weights)
    reader.notes.append(
        f"Weights are {weights}" + (f", and biases {biases}." if biases != weights else ".")
    )
    if mixed or mixed_biases:
        reader.notes.append("The layers differ in law. All are given the first layer's.")
    return MLP(
        [layer.width for layer in dense[:-1]],
        outputs=dense[-1].width,
        activation=next(iter(activations), None) or "identity",
        weight_variance=[layer.weight_variance for layer in dense],
        bias_variance=[layer.bias_variance for layer in dense],
        weights=weights,
        biases=None if biases == weights else biases,
    )


def _as_sequential(reader: Reader) -> layers.Sequential:
    if (law := likeliest_law(reader.weights)[0]) != "gaussian":
        reader.notes.append(
            f"Weights are Gaussian, though they look {law}. That changes the limit only through "
            f"the first layer, and less as its fan-in (here {reader.weights[0][0].size}) grows."
        )
    windows = (layers.Conv, layers.AvgPool, layers.GlobalAvgPool)
    if any(isinstance(layer, windows) for layer in reader.found):
        reader.notes.append(
            "Images come with channels LAST, as (inputs, rows, columns, channels): pass "
            "x.permute(0, 2, 3, 1)."
        )
    first = reader.weights[0]
    return layers.Sequential(
        *reader.found, input_channels=first.shape[1] if first.ndim == 4 else None
    )
