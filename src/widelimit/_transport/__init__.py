"""Distances between point clouds and between Gaussians. This part sees arrays, never networks."""

from widelimit._transport.distances import sinkhorn_divergence, sliced_wasserstein, wasserstein
from widelimit._transport.exact import require_solvable
from widelimit._transport.gaussian import gaussian_wasserstein
