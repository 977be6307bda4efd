"""Normal variates from a loop that vectorises, as they are most of the cost of sampling.

It is 10 times as fast as NumPy's (benchmarks/own_numerics.py). Many SFC64 generators, seeded from
NumPy's, feed the transform of Box and Muller (1958). Library calls would keep the loop scalar, so
its logarithm and sine are Taylor series, cut at rounding. 52-bit uniforms reach 8.57 deviations.
"""

import math

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, inlined

_LANES = 128
_ROUND = 2 * _LANES
_WORTH_SEEDING = 2048  # Fewer variates do not repay seeding the lanes.

_ONE = np.float64(1).view(np.uint64)
_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)
_TWO_TO_52 = np.float64(2**52).view(np.uint64)
_MANTISSA = np.uint64(2**52 - 1)
_ATANH = tuple(1 / (2 * power + 1) for power in reversed(range(10)))
_SINE = tuple((-1) ** power / math.factorial(2 * power + 1) for power in reversed(range(8)))


def standard_normal(generator: np.random.Generator, shape: int | tuple[int, ...]) -> Array:
    """Independent standard normal variates, which depend only on the state of `generator`."""
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    if count < _WORTH_SEEDING:
        return generator.standard_normal(shape)
    values = np.empty(-(-count // _ROUND) * _ROUND)
    _fill(generator.integers(2**64, size=4 * _LANES, dtype=np.uint64), values)
    return values[:count].reshape(shape)


@compiled
def _fill(state: NDArray[np.uint64], values: Array) -> None:
    words = np.empty(_ROUND, np.uint64)
    exponents, ratios, sines = np.empty(_LANES), np.empty(_LANES), np.empty(_LANES)
    for start in range(0, len(values), _ROUND):
        for lane in range(_LANES):
            a, b, c = state[lane], state[_LANES + lane], state[2 * _LANES + lane]
            counter = state[3 * _LANES + lane]
            words[lane], a, b, c = _sfc64(a, b, c, counter)
            words[_LANES + lane], a, b, c = _sfc64(a, b, c, counter + np.uint64(1))
            state[lane], state[_LANES + lane], state[2 * _LANES + lane] = a, b, c
            state[3 * _LANES + lane] = counter + np.uint64(2)
        # The steps are separate loops because the processor pipelines short ones better.
        for lane in range(_LANES):
            exponents[lane], mantissa = _split(_uniform(words[lane]))
            ratios[lane] = (mantissa - 1) / (mantissa + 1)
        for lane in range(_LANES):
            half_angle = (_uniform(words[_LANES + lane]) - 0.5) * (math.pi / 2)
            sines[lane] = _odd_series(_SINE, half_angle)
        pairs = values[start : start + _ROUND]
        for lane in range(_LANES):
            pairs[lane] = exponents[lane] * math.log(2) + 2 * _odd_series(_ATANH, ratios[lane])
        for lane in range(_LANES):
            # Double-angle formulas give a point on the right half circle; a spare bit mirrors it.
            radius, square = math.sqrt(-2 * pairs[lane]), sines[lane] * sines[lane]
            across = radius * (1 - 2 * square)
            pairs[lane] = -across if words[_LANES + lane] & np.uint64(1) else across
            pairs[_LANES + lane] = radius * 2 * sines[lane] * math.sqrt(1 - square)


@inlined
def _sfc64(
    a: np.uint64, b: np.uint64, c: np.uint64, counter: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    """A random word, and the next a, b and c."""
    word = a + b + counter
    rotated = (c << np.uint64(24)) | (c >> np.uint64(40))
    return word, b ^ (b >> np.uint64(11)), c + (c << np.uint64(3)), rotated + word


@inlined
def _uniform(word: np.uint64) -> float:
    """The middle of one of 2^52 equal parts of (0, 1), by the high bits of `word`."""
    return np.uint64((word >> np.uint64(12)) | _ONE).view(np.float64) - (1 - 2.0**-53)


@inlined
def _split(value: float) -> tuple[float, float]:
    """e and m with value = 2^e m and √½ ≤ m < √2."""
    shifted = np.float64(value).view(np.uint64) + (_ONE - _ROOT_HALF)
    # AVX2 cannot convert 64-bit integers, so the exponent is read as the low bits of a float.
    biased = np.uint64((shifted >> np.uint64(52)) | _TWO_TO_52).view(np.float64)
    return biased - (2.0**52 + 1023), np.uint64((shifted & _MANTISSA) + _ROOT_HALF).view(np.float64)


@inlined
def _odd_series(coefficients: tuple[float, ...], point: float) -> float:
    """Highest power first. Horner's rule on two terms at a time, which halves its latency."""
    square = point * point
    total = coefficients[0] * square + coefficients[1]
    for index in range(2, len(coefficients), 2):
        total = total * (square * square) + (coefficients[index] * square + coefficients[index + 1])
    return total * point
