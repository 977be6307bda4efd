"""The exact posterior of a linear network with one output.

Its output has the law of a Gaussian process whose kernel follows K ← τ c_w K + c_b, with an
independent τ = χ²_n / n for each hidden layer of n units. The scales are integrated by the
trapezoidal rule in log τ, which converges geometrically.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special, stats


class Exact(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    log_evidence: float
    distance: np.ndarray  # W₂ from the limit, at each test.
    rms: float  # Of the distance, in the limit's deviations.


def linear_posterior(net, x, y, noise, x_test, nodes=61):
    rules = [_scale_rule(width, nodes) for width in net.hidden]
    scales = np.array([*itertools.product(*(rule[0] for rule in rules)), [1.0] * len(rules)])
    log_priors = np.sum(list(itertools.product(*(rule[1] for rule in rules))), axis=1)
    # The kernel is slope · x·x′ + offset. The last entry of each array is the limit's.
    slope, offset = net.weight_variances[0] / x.shape[1], net.bias_variances[0]
    layers = zip(scales.T, net.weight_variances[1:], net.bias_variances[1:], strict=True)
    for scale, weight, bias in layers:
        slope, offset = scale * weight * slope, scale * weight * offset + bias
    # In the eigenbasis of x xᵀ, K + noise is a diagonal plus the offset's term of rank one.
    spectrum, basis = np.linalg.eigh(x @ x.T)
    slope, offset, ones, y = slope[:, None], offset[:, None], basis.sum(axis=0), y @ basis
    diagonal = slope * spectrum + noise
    denominator = 1 + offset * (ones**2 / diagonal).sum(axis=1, keepdims=True)

    def form(u, v):
        """uᵀ (K + noise)⁻¹ v."""
        uv, u1, v1 = ((each / diagonal).sum(axis=-1) for each in (u * v, u * ones, v * ones))
        return uv - (offset / denominator)[:, 0] * u1 * v1

    logs = -(form(y, y) + np.log(2 * np.pi * diagonal).sum(axis=1) + np.log(denominator[:, 0])) / 2
    cross = slope * (x_test @ x.T @ basis)[:, None] + offset * ones
    means = form(cross, y).T
    variances = slope * (x_test**2).sum(axis=1) + offset - form(cross, cross).T
    shares = special.softmax(logs[:-1] + log_priors)
    mean = shares @ means[:-1]
    variance = shares @ (variances + (means - mean) ** 2)[:-1]
    pairs = zip(means.T, np.sqrt(variances.T), strict=True)
    distance = np.array([_distance(shares, *pair) for pair in pairs])
    rms = np.sqrt(np.mean(distance**2 / variances[-1]))
    return Exact(mean, variance, special.logsumexp(logs[:-1] + log_priors), distance, rms)


def _scale_rule(width, nodes):
    law = stats.gamma(width / 2, scale=2 / width)
    scales = np.geomspace(law.ppf(1e-10), law.isf(1e-22), nodes)
    return scales, special.log_softmax(law.logpdf(scales) + np.log(scales))


def _distance(shares, means, deviations):
    """∫ (f − the limit's quantile at f's rank)² over the mixture's density."""
    kept = shares > 1e-12
    shares, centres, widths = shares[kept], means[:-1][kept], deviations[:-1][kept]
    grid = np.linspace((centres - 5 * widths).min(), (centres + 5 * widths).max(), 401)
    scores = (grid[:, None] - centres) / widths
    density = np.exp(-(scores**2) / 2) / widths @ shares
    ranks = special.ndtri(np.clip(special.ndtr(scores) @ shares, 1e-15, 1 - 1e-15))
    return np.sqrt(np.average((grid - means[-1] - deviations[-1] * ranks) ** 2, weights=density))
