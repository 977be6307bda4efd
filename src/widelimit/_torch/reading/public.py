"""From a PyTorch module to a network."""

from typing import Any

from widelimit._networks import Network
from widelimit._networks.affine import PARAMETERIZATIONS
from widelimit._support import checks
from widelimit._support.errors import InputError, import_extra


def from_torch(
    module: Any, *, example: Any = None, parameterization: str = "standard", quiet: bool = False
) -> Network:
    """The network that a freshly initialised PyTorch module was drawn from.

    A float64 copy of the module is traced with torch.fx. The result is checked against that copy,
    and the copy against the module's outputs and gradients in its own precision. The module and
    PyTorch's random state are left as they were.

    Each layer's ``weight_variance`` is its fan-in times the mean square of its weights, and its
    ``bias_variance`` the mean square of its biases, so any centred, independent initialisation is
    followed. What was measured and assumed goes to the logger "widelimit" as a warning, which
    Python prints on standard error by default.

    Parameters
    ----------
    module
        An ``nn.Module`` that maps one batch of floats to one tensor. The PyTorch guide lists the
        operations that it may use.
    example
        A batch of inputs in the module's own layout. Only its shape is read. It is needed where
        the module does not reveal a shape, or where its layers depend on the size of the input.
    parameterization
        With "standard", the result's NTK is the module's own: that of gradient descent on the
        parameters that require gradients. With "ntk", it is that of the same weights and biases
        in the NTK parameterization, all of them trained. The NNGP is the same for both.
    quiet
        Log nothing.

    Returns
    -------
    An `MLP` if Linear layers alternate with one activation, and otherwise a `layers.Sequential`.
    Both keep the law of the weights, and refuse inputs of a size that the module does not take.
    Images have their **channels last**: pass ``x.permute(0, 2, 3, 1)``.

    Raises
    ------
    NotCoveredError
        If the module has no known limit, or its weights show that it was trained. The message
        gives the position. `TorchModel` can still sample a module that has no known limit.
    """
    nn = import_extra("torch", "torch").nn
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module; got a {type(module).__name__}.")
    checks.one_of(parameterization, "parameterization", PARAMETERIZATIONS)
    shape = None
    if example is not None:
        shape = tuple(getattr(example, "shape", ()))[1:]
        if not shape or 0 in shape:
            raise InputError(
                "example must be a tensor or an array that holds a batch of inputs, such as "
                "torch.zeros(1, 3, 32, 32)."
            )
    from widelimit._torch.reading.conversion import announce, converted  # It imports PyTorch.

    conversion = converted(module, shape, parameterization, may_be_part=True)
    if not quiet:
        announce([*conversion.notes, *conversion.layout_notes])
    return conversion.net
