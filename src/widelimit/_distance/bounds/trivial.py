"""Ceilings on tr EA, for the trivial bound W² ≤ outputs·(tr EA + tr K) of independent draws."""

import math

import numpy as np

from widelimit._networks import MLP
from widelimit._networks.activations import BUILT_IN, Activation


def mean_square_ceilings(net: MLP, sizes: list[float], mass: float) -> list[float]:
    """At least √tr EA at each affine layer and any widths, given √tr K and the rows' total mass."""
    f = net.activation
    if f.slopes is not None or _has_concave_moment(f):
        return sizes
    # gelu and silu are z·P(z) with P(z) + P(−z) = 1, so σ(z)² + σ(−z)² ≤ z².
    gain = math.sqrt(0.5) if _is_built_in(f, "gelu", "silu") else f.symmetric_lipschitz or 0.0
    offset = abs(float(f(np.zeros(1))[0])) * math.sqrt(mass)
    bounded = _is_built_in(f, "sin", "cos", "gaussian")
    amplitude = abs(vars(f)["a"]) * math.sqrt(mass) if bounded else math.inf
    ceilings = sizes[:2]  # The first layer is Gaussian, so the second has EA = K.
    for weight, bias in zip(net.weight_variances[2:], net.bias_variances[2:], strict=True):
        features = min(offset + gain * ceilings[-1], amplitude) if gain else offset
        signal = math.sqrt(weight) * features if weight else 0.0
        ceilings.append(math.hypot(signal, math.sqrt(bias) * math.sqrt(mass)))
    return ceilings


def _has_concave_moment(f: Activation) -> bool:
    """Whether E σ(√q·z)² is concave and rising in q. Jensen's inequality then gives EA ≤ K."""
    if _is_built_in(f, "hardtanh"):
        return f.kinks[0] <= 0 <= f.kinks[1]
    return _is_built_in(f, "tanh", "sigmoid", "erf", "rbf") or (_is_built_in(f, "sin") and f.odd)


def _is_built_in(f: Activation, *names: str) -> bool:
    return any(type(f) is BUILT_IN[name] for name in names)
