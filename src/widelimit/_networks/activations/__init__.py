"""Activation functions and their Gaussian moments."""

from widelimit._networks.activations import closed_forms, homogeneous, integrated  # Built-ins.
from widelimit._networks.activations.base import (
    BUILT_IN,
    Activation,
    DiagonalMoments,
    activation,
    as_activation,
)
from widelimit._networks.activations.custom import custom_activation
from widelimit._networks.activations.moments import moment_matrix, second_moment, warn_if_inaccurate
from widelimit._networks.activations.tile import Tile
