"""Kernels from mpmath and from SciPy's adaptive quadrature, sharing no code with the package."""

import mpmath as mp
import numpy as np
from scipy import integrate


def _angle(q, q2, c):
    return mp.acos(max(-1, min(1, c / mp.sqrt(q * q2))))


def _leaky(slope):
    def moments(q, q2, c):
        if q * q2 == 0:
            return 0, 0
        theta, a = _angle(q, q2, c), mp.mpf(slope)
        same = mp.sin(theta) + (mp.pi - theta) * mp.cos(theta)
        crossed = mp.sin(theta) - theta * mp.cos(theta)
        return (
            mp.sqrt(q * q2) * ((1 + a * a) * same - 2 * a * crossed) / (2 * mp.pi),
            ((1 + a * a) * (mp.pi - theta) + 2 * a * theta) / (2 * mp.pi),
        )

    return moments


def _sign(q, q2, c):
    if q * q2 == 0:
        return 0, 0
    return (
        mp.sign(c) if c * c >= q * q2 * (1 - mp.eps * 1e6) else 1 - 2 * _angle(q, q2, c) / mp.pi
    ), 0


def _erf(q, q2, c):
    both = (1 + 2 * q) * (1 + 2 * q2)
    return 2 / mp.pi * mp.asin(2 * c / mp.sqrt(both)), 4 / mp.pi / mp.sqrt(both - 4 * c * c)


def _gelu(q, q2, c):
    both = (1 + q) * (1 + q2)
    root = mp.sqrt(both - c * c)
    angle = mp.atan2(root, -c)
    moment = (c * c + q * q2 * root**2) / (both * root) + c * angle
    slope = angle + c / root * (1 / (1 + q) + 1 / (1 + q2) + 1 / root**2)
    return moment / (2 * mp.pi), slope / (2 * mp.pi)


def _sin(q, q2, c):
    near, far = mp.exp(c - (q + q2) / 2), mp.exp(-c - (q + q2) / 2)
    return (near - far) / 2, (near + far) / 2


MOMENTS = {
    "relu": _leaky(0),
    "leaky_relu": _leaky(0.01),
    "abs": _leaky(-1),
    "identity": _leaky(1),
    "sign": _sign,
    "erf": _erf,
    "gelu": _gelu,
    "sin": _sin,
}


def precise_kernels(name, net, x, digits=80):
    """(NNGP, NTK) of the MLP `net`, with the closed form called `name`."""
    pairs = [(i, j) for i in range(len(x)) for j in range(i + 1)]
    with mp.workdps(digits):
        rows = [[mp.mpf(float(value)) for value in row] for row in x]
        moments = {(i, j): (mp.fdot(rows[i], rows[j]) / len(rows[i]), 0) for i, j in pairs}
        tangent = dict.fromkeys(pairs, 0)
        for layer, (w, b) in enumerate(zip(net.weight_variances, net.bias_variances, strict=True)):
            kernel = {pair: w * moments[pair][0] + b for pair in pairs}
            tangent = {pair: kernel[pair] + w * moments[pair][1] * tangent[pair] for pair in pairs}
            if layer < len(net.hidden):
                moments = {
                    (i, j): MOMENTS[name](kernel[i, i], kernel[j, j], kernel[i, j])
                    for i, j in pairs
                }
    count = range(len(x))
    return [
        np.array([[float(each[max(i, j), min(i, j)]) for j in count] for i in count])
        for each in (kernel, tangent)
    ]


def polar_moment(f, kinks, u, v):
    """E f(⟨u, g⟩) f(⟨v, g⟩) for a standard normal g in the plane, by adaptive quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    fixed, both = [0, *np.geomspace(0.01, 9, 16)], np.array([u, v])

    def along_ray(angle):
        a, b = both @ [np.cos(angle), np.sin(angle)]
        cuts = [kink / slope for kink in kinks for slope in (a, b) if 0 < kink / slope < 9]
        edges = np.array(sorted(fixed + cuts))[:, None]
        half = (edges[1:] - edges[:-1]) / 2
        r = edges[:-1] + half * (nodes + 1)
        return np.sum(half * weights * r * np.exp(-r * r / 2) * f(a * r) * f(b * r))

    flips = [np.arctan2(w[1], w[0]) + np.pi / 2 for w in (u, v, np.add(u, v), np.subtract(u, v))]
    points = np.mod(np.add.outer(flips, [0, np.pi]), 2 * np.pi).ravel()
    value, _ = integrate.quad(
        along_ray, 0, 2 * np.pi, points=points, epsabs=0, epsrel=1e-11, limit=400
    )
    return value / (2 * np.pi)
