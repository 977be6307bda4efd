"""Rough costs on one core, in nanoseconds. They choose between methods and size the tasks.

They are constants, not measurements, so that a seed gives the same draws on every machine.
"""

VARIATE = 2.0
OTHER_VARIATE = 6.0  # Of a law that is not Gaussian.
ENTRY = 2.0  # A homogeneous activation, or another pass over an array.
SMOOTH = 15.0  # What any other activation adds.
CHI_SQUARES = 150.0
NODE = 3e4  # The interpreter's share of a layer, however few the draws.
_MULTIPLY_ADD = 0.05
_ORTHOGONALISE = 0.15


def product(points: int, terms: int, units: int, variate: float = VARIATE) -> float:
    """Drawing a (terms, units) matrix, and applying it to (points, terms)."""
    return units * (terms * (variate + _MULTIPLY_ADD * points) + ENTRY * points)


def compression(points: int, terms: int) -> float:
    return _ORTHOGONALISE * terms * points**2 if terms > points else 0.0


def worth_compressing(points: int, terms: int, units: int) -> bool:
    """Whether a factor should be compressed before `units` Gaussian units read it."""
    saving = product(points, terms, units) - product(points, points, units)
    return saving > compression(points, terms)


def gaussian_layer(points: int, terms: int, units: int) -> float:
    compressed = compression(points, terms) + product(points, min(points, terms), units)
    return min(compressed, product(points, terms, units))
