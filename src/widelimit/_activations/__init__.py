"""Activation functions and their Gaussian moments."""

from widelimit._activations import closed_forms, homogeneous, integrated  # Built-ins.
from widelimit._activations.base import (
    BUILT_IN,
    Activation,
    DiagonalMoments,
    activation,
    as_activation,
)
from widelimit._activations.custom import custom_activation
from widelimit._activations.moments import moment_matrix, second_moment, warn_if_inaccurate
from widelimit._activations.tile import Tile
