"""The fields of a `Kernel`. The compiled engine computes them, unless something is traced."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from widelimit._limit.kernels import kernel_diagonals
from widelimit._limit.kernels.driver import KINDS, program_matrices
from widelimit._limit.kernels.program import build_program
from widelimit._networks import layers
from widelimit._networks.base import outline
from widelimit._networks.graph import lower
from widelimit._support.arrays import Tensor, is_jax, namespace
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit.compat import _jax
from widelimit.compat._kernel import Kernel, paired
from widelimit.compat._traced_kernels import continued
from widelimit.differentiable._public import _computed

_ROWS = 64  # Inputs whose own kernels JAX holds at a time.


class Limit:
    """A network's kernels. Later calls reuse the programs that earlier ones have built."""

    def __init__(self, net: layers.Sequential, diagonal_spatial: bool, diagonal_batch: bool):
        self.net, self.diagonal_spatial, self.diagonal_batch = net, diagonal_spatial, diagonal_batch
        self._is_traced = _jax.has_traced_settings(net)
        graph = functools.cache(lambda shape: lower(net, shape, keep_positions=True, traced=True))
        self._graph = graph
        self._program = functools.cache(lambda shape, tangent: build_program(graph(shape), tangent))

    def fields(self, x: Tensor, x2: Tensor | None, names: Collection[str]) -> dict[str, Any]:
        """Of the arrays, only those that `names` asks for."""
        # In neural-tangents, equal batches share their masks of dropout.
        same: Any = x2 is None or x2 is x
        if not same and x2 is not None and x.shape == x2.shape:
            same = (x == x2).all() if _jax.any_traced(x, x2) else np.array_equal(x, x2)
        if _jax.any_traced(x, x2) or self._is_traced:
            x, x2 = (each if each is None else _jax.as_jax(each) for each in (x, x2))
        last = self._graph(x.shape[1:]).last
        fields = {"x1_is_x2": same, "is_gaussian": last.gaussian}
        fields |= {"diagonal_batch": self.diagonal_batch, "diagonal_spatial": self.diagonal_spatial}
        if kinds := tuple(kind for kind in KINDS if kind in names):
            found = self._between(x, None if same is True else x2, kinds)
            if is_jax(same) and any(isinstance(each, layers.Dropout) for each in outline(self.net)):
                pairs = zip(self._between(x, None, kinds), found, strict=True)
                found = [namespace(x).where(same, *pair) for pair in pairs]
            fields.update(zip(kinds, found, strict=True))
        for name, rows in ("cov1", x), ("cov2", x2):
            if name in names and rows is not None:
                fields[name] = self._within(rows, has_positions=len(last.shape) > 1)
        return fields

    def _between(self, x: Tensor, x2: Tensor | None, kinds: tuple[str, ...]) -> list[Tensor]:
        kernels: Sequence[Tensor]
        if is_jax(x):
            kernels = _computed(self.net, x, x2, kinds, keep_positions=True)
        else:
            program = self._program(x.shape[1:], "ntk" in kinds)
            kernels = program_matrices(program, x, x2, kinds, Runner())
        found = [paired(each, first=2) for each in kernels]
        return [_at_equal_places(each, 2) for each in found] if self.diagonal_spatial else found

    def _within(self, x: Tensor, has_positions: bool) -> Tensor:
        def of_row(row: Tensor) -> Tensor:
            return self._between(row[None], None, ("nngp",))[0][0, 0]

        if not self.diagonal_batch:
            return self._between(x, None, ("nngp",))[0]
        if is_jax(x):
            return _jax.jax.lax.map(of_row, x, batch_size=_ROWS)
        if has_positions:
            return np.array([of_row(row) for row in x])
        return kernel_diagonals(self.net, x, ("nngp",), Runner())[0]


def after_kernel(
    net: layers.Sequential, kernel: Kernel, pattern: Any, diagonal_batch: Any, diagonal_spatial: Any
) -> dict[str, Any]:
    """The two options are those of the `kernel`, unless they ask for less."""
    if (diagonal_batch is False and kernel.diagonal_batch) or (
        diagonal_spatial is False and kernel.diagonal_spatial
    ):
        raise InputError("The Kernel holds only a diagonal. Compute it with the same options.")
    edges = (None, None) if pattern is None else edges_of(pattern, kernel.cov2 is None)
    last, arrays = continued(net, kernel, edges)
    if kernel.cov2 is None:
        del arrays["cov2"]
    for name, array in arrays.items():
        batches = 2 if name in KINDS or not kernel.diagonal_batch else 1
        if diagonal_spatial and not kernel.diagonal_spatial:
            array = _at_equal_places(array, batches)
        if diagonal_batch and name not in KINDS and batches == 2:
            array = namespace(array).einsum("ii...->i...", array)
        arrays[name] = array
    return arrays | {
        "x1_is_x2": kernel.x1_is_x2,
        "is_gaussian": last.gaussian,
        "diagonal_batch": bool(diagonal_batch or kernel.diagonal_batch),
        "diagonal_spatial": bool(diagonal_spatial or kernel.diagonal_spatial),
    }


def edges_of(pattern: Any, is_square: bool) -> tuple[Tensor, Tensor]:
    """A square kernel needs only the first of the pair."""
    if not isinstance(pattern, tuple | list) or len(pattern) != 2:
        raise InputError("pattern must be a pair: the adjacency matrices of x1, and those of x2.")
    edges = pattern[0], pattern[0] if is_square and pattern[1] is None else pattern[1]
    return _jax.array(edges[0], "pattern"), _jax.array(edges[1], "pattern")


def _at_equal_places(kernel: Tensor, batches: int) -> Tensor:
    """Each axis of positions once, in place of twice. They follow the axes of the `batches`."""
    axes = "pqr"[: (kernel.ndim - batches) // 2]
    twice = "".join(2 * axis for axis in axes)
    return namespace(kernel).einsum(f"...{twice}->...{axes}", kernel).copy()
