"""Which free parameters a tensor of weights consists of, and that none serves twice."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widelimit._support.checks import Array
from widelimit._torch.reading.replica import Replica, Unsupported

_DERIVED = (
    "its weights are not free parameters, but computed from others, as under weight_norm, "
    "spectral_norm or pruning. Remove that, for instance with remove_parametrizations."
)
_FEW_SIGNS = 32  # Two draws of fewer random signs than this can be equal by chance.


class Parameters(NamedTuple):
    """A tensor that the module uses is `factor` times these `values`."""

    values: Array
    factor: float
    trainable: bool
    storage: Any  # Names the memory that holds the values in the user's module.
    offsets: NDArray[np.intp]  # The place of each value in that memory.

    def rearranged(self, change: Callable[[Any], Any]) -> "Parameters":
        return self._replace(values=change(self.values), offsets=change(self.offsets))


def parameters_in(replica: Replica, tensor: Tensor) -> Parameters:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise Unsupported("it is supported only with real parameters.")
    values = tensor.detach().numpy()
    if tensor in replica.originals and (original := replica.originals[tensor]).is_leaf:
        trainable = tensor.requires_grad and original.requires_grad
        return Parameters(values, 1.0, trainable, *_memory(original))
    if tensor.requires_grad:
        return _by_gradient(replica, tensor)
    storage, offsets = _memory(tensor)
    for twin, original in replica.originals.items():  # It may be a detached view.
        if twin.layout == torch.strided and twin.is_contiguous() and storage_of(twin) == storage:
            storage, places = _memory(original)
            return Parameters(values, 1.0, False, storage, places.ravel()[offsets])
    return Parameters(values, 1.0, False, storage, offsets)


def _by_gradient(replica: Replica, tensor: Tensor) -> Parameters:
    """If each entry is c times a parameter of its own, then the gradient of Σ k · (entry k) holds
    each of c, 2c, 3c, ... once, and so tells which parameter is where."""
    if not replica.free:
        raise Unsupported(_DERIVED)
    labels = torch.arange(1, tensor.numel() + 1, dtype=torch.float64)
    gradients = torch.autograd.grad(
        tensor, replica.free, labels.view(tensor.shape), retain_graph=True, allow_unused=True
    )
    reached = [(p, g) for p, g in zip(replica.free, gradients, strict=True) if g is not None]
    if len(reached) != 1:
        raise Unsupported(_DERIVED)
    parameter, gradient = reached[0][0], reached[0][1].numpy().ravel()
    places = np.flatnonzero(gradient)
    places = places[np.argsort(np.abs(gradient[places]))]
    if len(places) != len(labels):
        raise Unsupported(_DERIVED)
    factor, places = float(gradient[places[0]]), places.reshape(tensor.shape)
    values = parameter.detach().numpy().ravel()[places]
    pairs = (gradient[places].ravel(), labels.numpy()), (tensor.detach().numpy(), values)
    if not all(np.allclose(got, factor * each, rtol=1e-12, atol=0) for got, each in pairs):
        raise Unsupported(_DERIVED)
    original = replica.originals[parameter]
    storage, offsets = _memory(original)
    return Parameters(values, factor, original.requires_grad, storage, offsets.ravel()[places])


def storage_of(tensor: Tensor) -> tuple[Any, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _memory(tensor: Tensor) -> tuple[Any, Any]:
    grids = np.indices(tensor.shape, sparse=True)
    steps = (grid * stride for grid, stride in zip(grids, tensor.stride(), strict=True))
    return storage_of(tensor), sum(steps, np.array(tensor.storage_offset()))


class Ledger:
    """Which layer has used each parameter."""

    def __init__(self) -> None:
        self._by_storage: dict[Any, list[tuple[Any, str]]] = {}
        self._by_values: dict[bytes, str] = {}

    def claim(self, parameters: Parameters, where: str) -> str | None:
        """Enters them as those of `where`. Returns their earlier user, if they have one."""
        offsets = np.unique(parameters.offsets)
        if offsets.size < parameters.values.size:
            return where
        users = self._by_storage.setdefault(parameters.storage, [])
        for taken, user in users:
            if np.isin(offsets, taken, assume_unique=True).any():
                return user
        users.append((offsets, where))
        # A copy has memory of its own. Sorting finds a transposed one, but would also confuse
        # independent draws from a law of few values.
        values = np.sort(parameters.values, axis=None)
        distinct = 1 + np.count_nonzero(np.diff(values))
        are_signs = distinct == 2 and values[0] == -values[-1]
        if distinct == 1 or (are_signs and values.size < _FEW_SIGNS):
            return None
        digest = hashlib.sha256((values if distinct > 3 else parameters.values).tobytes()).digest()
        earlier = self._by_values.get(digest)
        self._by_values[digest] = where
        return earlier
