"""Draws from finite networks and from their Gaussian limit."""

from widelimit._sampling.finite import draw_nanoseconds, output_factors, sample
from widelimit._sampling.limit import sample_gaussian, sample_limit
from widelimit._sampling.models import SampledModel
from widelimit._sampling.normals import standard_normal
