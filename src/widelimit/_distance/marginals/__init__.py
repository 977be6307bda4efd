"""The distance of one output, or of the difference between two, for any network."""

from widelimit._distance.marginals.answer import MarginalDistance, marginal_distance
