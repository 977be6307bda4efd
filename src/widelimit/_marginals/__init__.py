"""The distance of one output, or of the difference between two, for any network."""

from widelimit._marginals.public import MarginalDistance, marginal_distance
