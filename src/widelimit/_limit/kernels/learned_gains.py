"""The NTK's term for a learned gain g that an activation f follows, as after a normalisation."""

import dataclasses

from widelimit._limit.kernels.rule import KernelRule
from widelimit._limit.kernels.rules.affine import Gains, Rescale
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node


def settle_gains(node_rules: list[list[KernelRule]], graph: Graph[Node]) -> None:
    """Makes each such term exact where that is simple, and otherwise marks it as approximate.

    The derivative of f(g u) by g is u f′(g u). If f is positively homogeneous that is f(g u) / g,
    so the term is the NNGP after the activation, over g².
    """
    for index, rules in enumerate(node_rules):
        match rules:
            case [Rescale(weight_variance=square, gains=gains) as rule] if gains.weights and square:
                reader = graph.readers[index]
                f = getattr(graph.nodes[reader[0]].op, "activation", None) if reader else None
                if f and f.slopes is not None and len(reader) == 1:
                    rules[0] = dataclasses.replace(rule, gains=Gains(0.0, gains.biases))
                    node_rules[reader[0]].append(Rescale(1.0, 0.0, Gains(1 / square, 0.0)))
                elif _reaches_activation(graph, index):
                    rules[0] = dataclasses.replace(rule, approximate=True)


def _reaches_activation(graph: Graph[Node], index: int) -> bool:
    """Whether the node's channels reach one before any weights have mixed them."""
    pending, seen = [index], {index}
    while pending:
        for reader in set(graph.readers[pending.pop()]) - seen:
            seen.add(reader)
            if isinstance(op := graph.nodes[reader].op, layers.Nonlinearity):
                return True
            if not isinstance(op, layers.Affine):
                pending.append(reader)
    return False
