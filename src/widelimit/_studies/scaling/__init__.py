"""How a model's training changes with its width, and what to change to make it muP."""

from widelimit._studies.scaling.public import check_scaling
from widelimit._studies.scaling.results import ScalingCheck
