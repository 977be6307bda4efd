"""The kernels that the compiled engine cannot give: of traced values, and from a `Kernel` on."""

import functools
import math
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.activations.custom import Custom
from widelimit._networks.activations.panels import gauss
from widelimit._networks.activations.unlisted import GivenMoments
from widelimit._networks.graph import Graph, Node, lower
from widelimit._networks.graph.patterns import needs_all_pairs
from widelimit._support.arrays import Tensor, is_jax, like, namespace
from widelimit._support.errors import InputError, warn_accuracy
from widelimit.compat import _jax
from widelimit.compat._jax import jax
from widelimit.compat._kernel import Kernel, paired
from widelimit.differentiable._driver import steps_of, walk_own, walk_pairs
from widelimit.differentiable._layers import Both
from widelimit.differentiable._libraries import full_precision, in_blocks
from widelimit.differentiable._moments import Moments, moments
from widelimit.differentiable._normals import Normals, root

_NODES = 32  # For the radius, and for each quarter of the circle.
_STATED_ERROR = 1e-4


def continued(net: layers.Sequential, kernel: Kernel, edges: Any) -> tuple[Node, dict[str, Any]]:
    """The last node of `net`, and the arrays of the `Kernel` after it. `edges` is a pair."""
    graph = _graph_after(net, kernel, has_edges=edges[0] is not None)
    all_pairs = needs_all_pairs(graph)
    if kernel.diagonal_spatial:
        if any(node.op._mixes_positions for node in graph.nodes):
            raise InputError(
                "The model mixes positions, but the Kernel pairs only equal ones. Compute that "
                "with diagonal_spatial=False."
            )
        all_pairs = [False] * len(all_pairs)
    ntk = 0 * kernel.nngp if kernel.ntk is None or not np.ndim(kernel.ntk) else kernel.ntk
    arrays = kernel.nngp, ntk, kernel.cov1, kernel.cov1 if kernel.cov2 is None else kernel.cov2
    arrays = tuple(_jax.array(each, "The Kernel") for each in arrays)
    if _jax.any_traced(arrays, edges, kernel.x1_is_x2) or _jax.has_traced_settings(net):
        arrays = tuple(map(_jax.as_jax, arrays))
    steps, positions = steps_of(graph, arrays[0], all_pairs), kernel.shape1[1:-1]
    xp, rows = namespace(*arrays), 1 + (not kernel.diagonal_batch)
    edges = [e if e is None else like(e, arrays[0]).reshape(-1, *e.shape[-2:]) for e in edges]

    def for_rules(k: Tensor, batches: int = 2) -> Tensor:
        """As (inputs, inputs, positions, positions)."""
        k = k if batches == 2 else k[:, None]
        if not kernel.diagonal_spatial:
            k = k.transpose(0, 1, *range(2, k.ndim, 2), *range(3, k.ndim, 2))
        return k.reshape(*k.shape[:2], math.prod(positions), -1)

    def for_kernel(k: Tensor) -> Tensor:
        shape = graph.last.shape[:-1] * (1 if kernel.diagonal_spatial else 2)
        k = k.reshape(*k.shape[:2], *shape)
        return k if kernel.diagonal_spatial else paired(k, first=2)

    def diagonal(k: Tensor) -> Tensor:
        return k[np.arange(len(k)), np.arange(len(k))][:, None]

    def between(first: Both, notes: Any, notes2: Any, same: Any) -> Both:
        found = walk_pairs(steps, first, notes, notes2)
        if first.nngp.shape[0] != first.nngp.shape[1]:
            return found
        own, _ = walk_own(steps, first.mapped(diagonal), edges[0])  # It differs under dropout.
        is_own = (xp.eye(len(own.nngp), dtype=bool) & xp.asarray(same))[..., None, None]
        return Both(*(xp.where(is_own, *each) for each in zip(own, found, strict=True)))

    def alone(cov: Tensor, edges: Tensor) -> tuple[Tensor, Any]:
        first = Both(cov := for_rules(cov, rows), cov)
        own, notes = walk_own(steps, first if rows == 1 else first.mapped(diagonal), edges)
        if rows == 1:
            return for_kernel(own.nngp)[:, 0], notes
        return for_kernel(between(first, notes, notes, True).nngp), notes

    with full_precision(arrays[0]):
        (cov1, notes), (cov2, notes2) = map(alone, arrays[2:], edges)
        found = between(Both(*map(for_rules, arrays[:2])), notes, notes2, kernel.x1_is_x2)
    return graph.last, found.mapped(for_kernel)._asdict() | {"cov1": cov1, "cov2": cov2}


def _graph_after(net: layers.Sequential, kernel: Kernel, has_edges: bool) -> Graph[Node]:
    """It is lowered after layers that stand for the `kernel`'s model, and then do nothing."""
    *positions, channels = kernel.shape1[1:]
    before = [layers.Dense(channels), *[layers.Nonlinearity("relu")] * (not kernel.is_gaussian)]
    shape = (*positions, channels + positions[0] if has_edges else channels)
    nodes = list(
        lower(layers.Sequential(*before, net), shape, keep_positions=True, traced=True).nodes
    )
    for index in range(1, len(before) + 1):
        nodes[index] = nodes[index]._replace(op=layers.Identity())
    return Graph(tuple(nodes))


@moments.register
def _(f: GivenMoments, u: Normals) -> Moments:
    """E f′(u) f′(v) is the derivative of the given moment in the covariance."""
    slope = f.slope_moment or jax.grad(f.moment)
    moment, slope = (jax.numpy.vectorize(each)(u.c, u.p, u.q) for each in (f.moment, slope))
    return like(moment, u.c), like(slope, u.c)


@moments.register
def _(f: Custom, u: Normals) -> Moments:
    """By quadrature, whose error is judged from a rule with fewer nodes."""

    def block(*entries: Tensor) -> tuple[Tensor, ...]:
        part = Normals(*entries)
        return *_in_polar_form(f, part, _NODES), *_in_polar_form(f, part, _NODES * 3 // 4)

    entries = tuple(each.reshape(-1, 1, 1) for each in u.xp.broadcast_arrays(u.c, u.p, u.q))
    moment, slope, *coarse = in_blocks(block, entries, cost=4 * _NODES**2)
    pairs = zip((moment, slope), coarse, strict=True)
    errors = (abs(a - b).max() > _STATED_ERROR * abs(a).max() for a, b in pairs)
    message = f"The kernel of {f} may be off by over 1e-4. That of concrete inputs is adaptive."
    if is_jax(is_rough := functools.reduce(u.xp.logical_or, errors)):
        _jax.warn_if(is_rough, message)
    elif is_rough:
        warn_accuracy(message)
    return moment.reshape(u.c.shape), slope.reshape(u.c.shape)


def _in_polar_form(f: Custom, u: Normals, count: int) -> Moments:
    """u = √p r sin φ and v = √q r sin(φ + θ). The arcs of φ end where either is 0, as at a kink."""
    xp, (nodes, weights) = u.xp, gauss(count)
    nodes, weights = (nodes + 1) / 2, weights / 2
    radii = 8 * nodes**2  # They crowd where f(√p r) turns if p is large.
    masses = like(16 * nodes * weights * radii * np.exp(-(radii**2) / 2) / (2 * math.pi), u.c)
    radii, masses = like(np.r_[radii, -radii], u.c), xp.concat([masses, masses])
    # So do the angles, at both ends of each arc.
    shares = like(np.sin(math.pi / 2 * nodes)[:, None] ** 2, u.c)
    weights = like((math.pi / 2 * np.sin(math.pi * nodes) * weights)[:, None], u.c)
    rest = math.pi - u.angle
    angles = xp.concat([rest * shares, rest + u.angle * shares], axis=1)
    masses = xp.concat([rest * weights, u.angle * weights], axis=1) * masses
    left, right = root(u.p) * xp.sin(angles) * radii, root(u.q) * xp.sin(angles + u.angle) * radii
    moment, slope = (xp.sum(masses * g(left) * g(right), axis=(1, 2)) for g in (f, f.derivative))
    return moment, slope
