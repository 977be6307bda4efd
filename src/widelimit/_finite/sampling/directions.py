"""An estimate of one finite network's NTK that needs only its forward pass.

For a random direction v of the parameters with E v vᵀ = I, the derivative J v of the outputs along
it has E (J v)(J v)ᵀ = J Jᵀ, which is the NTK. So the mean over directions is unbiased, up to the
error of a finite difference, about 1e-7.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint

_STEP = 2.0**-26  # The root of float64's precision, which balances truncation and rounding.
_DERIVATIVES_PER_UNIT = 4
_FEWEST_DERIVATIVES = 64


def directions_needed(hidden_widths: Sequence[int], outputs: int) -> int:
    """So many that their noise is small beside the variation of the NTK from network to network.

    That variation has a relative variance of a few times Σ 1/width: 3/width for one layer of ReLU.
    The mean over m squared derivatives adds 2/m, and each direction gives one for each of the
    `outputs` that the kernel is averaged over. So the count below adds at most Σ 1/width / 2.
    """
    inverse_width = sum(1 / width for width in hidden_widths) or math.inf
    return math.ceil(max(_DERIVATIVES_PER_UNIT / inverse_width, _FEWEST_DERIVATIVES) / outputs)


def derivatives(
    function: Callable[[list[Array]], Array],
    parameters: list[Array],
    directions: int,
    generator: np.random.Generator,
) -> Iterator[Array]:
    """Those of `function` at `parameters`, along random signs, which are cheaper than normals."""
    start = function(parameters)
    moved = [np.empty(each.shape) for each in parameters]  # Reused, as allocation would dominate.
    for _ in range(directions):
        checkpoint()
        for target, origin in zip(moved, parameters, strict=True):
            np.multiply(_signs(origin.shape, generator), _STEP, out=target)
            target += origin
        yield (function(moved) - start) / _STEP


def _signs(shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[np.int8]:
    count = math.prod(shape)
    octets = generator.integers(256, size=-(-count // 8), dtype=np.uint8)
    return 2 * np.unpackbits(octets, count=count).view(np.int8).reshape(shape) - 1
