"""Distances between point clouds and between Gaussians. This part sees arrays, never networks."""

from widelimit._distance.transport.distances import sliced_wasserstein, wasserstein
from widelimit._distance.transport.entropic import sinkhorn_divergence
from widelimit._distance.transport.exact import require_solvable
from widelimit._distance.transport.gaussian import gaussian_wasserstein
