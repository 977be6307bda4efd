"""Whether signals and gradients survive a network's depth at initialisation."""

from widelimit._finite.health.public import check_initialization, health_of
from widelimit._finite.health.results import InitializationCheck, LayerHealth
