"""Draws from finite networks at initialisation."""

from widelimit._finite.sampling.finite import draw_nanoseconds, output_factors
