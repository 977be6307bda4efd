"""What every layer must pass. A new one joins by appearing in one of `bodies.BODIES`."""

import numpy as np
from bodies import BODIES, OUTPUTS, assert_mean_is, build, every_body, explicit_outputs
from cases import assert_agrees

import widelimit as wl
from widelimit._finite.sampling import output_factors
from widelimit._limit.kernels import kernel_diagonals, program
from widelimit._networks.graph import lower
from widelimit._networks.graph.forward import draw_parameters
from widelimit._networks.operation import Operation
from widelimit._support.parallel import SERIAL

DRAWS = 300


def products(outputs):
    return outputs @ outputs.mT / OUTPUTS


def nudged(node, parameters, step, rng):
    """Each trainable parameter, as its parameterization defines it, moves by N(0, step²)."""
    if not isinstance(parameters, tuple):
        return parameters
    op, deviations = node.op, np.ones(2)
    if getattr(op, "parameterization", "standard") == "ntk":
        deviations = np.sqrt([op.weight_variance / node.fan_in, op.bias_variance])
    deviations *= [op.trainable in (True, name) for name in parameters._fields]
    return parameters._make(
        values + step * deviation * rng.standard_normal(values.shape)
        for values, deviation in zip(parameters, deviations, strict=True)
    )


def test_every_operation_is_in_the_battery():
    def leaves(kind):
        own = [each for each in kind.__subclasses__() if each.__module__.startswith("widelimit._")]
        return set().union(*map(leaves, own)) if own else {kind}

    graphs = (lower(net, x.shape[1:]) for net, x in map(build, BODIES))
    assert leaves(Operation) <= {type(node.op) for graph in graphs for node in graph.nodes}


@every_body
def test_the_sampler_tends_to_the_nngp(net, x, rng):
    kernel = wl.nngp(net, x)
    assert_mean_is(products(wl.sample(net, x, DRAWS, rng=rng)), kernel)
    factors = output_factors(lower(net, x.shape[1:]), x, DRAWS, rng)
    assert_mean_is(factors.mT @ factors, kernel)


@every_body
def test_explicit_networks_tend_to_both_kernels(net, x, rng):
    """Along a random direction of the parameters, the derivative's covariance is the NTK."""
    graph, step = lower(net, x.shape[1:]), 1e-7
    start = [draw_parameters(node.op, node, DRAWS, rng) for node in graph.nodes]
    moved = [nudged(node, each, step, rng) for node, each in zip(graph.nodes, start, strict=True)]
    outputs, kernels = explicit_outputs(graph, start, x), wl.kernels(net, x)
    assert_mean_is(products(outputs), kernels.nngp)
    assert_mean_is(products((explicit_outputs(graph, moved, x) - outputs) / step), kernels.ntk)


@every_body
def test_the_engine_agrees_with_itself(net, x, monkeypatch):
    whole = wl.kernels(net, x)
    for matrix in (whole.nngp, whole.ntk):
        assert (matrix == matrix.T).all() and np.linalg.eigvalsh(
            matrix
        ).min() > -1e-14 * matrix.max()
    assert_agrees(wl.nngp(net, x), whole.nngp, 1e-13)
    assert_agrees(kernel_diagonals(net, x, ("ntk",), SERIAL)[0], whole.ntk.diagonal(), 1e-13)
    assert_agrees(wl.ntk(net, x[:1], x[1:]), whole.ntk[:1, 1:], 1e-12)
    monkeypatch.setattr(program, "TILE_ENTRIES", 1)
    assert_agrees(wl.ntk(net, x, workers=2), whole.ntk, 1e-12)
