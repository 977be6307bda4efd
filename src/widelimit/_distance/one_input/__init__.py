"""The exact distance between a network and its limit at one input."""

from widelimit._distance.one_input.exact import one_input_distance, row_distances
