"""Graph networks. Each input is a graph, and its adjacency matrix travels in x."""

import dataclasses
from typing import Any

import numpy as np

from widelimit._networks.operation import Fixed, Shape, Signal
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_traced, like, namespace
from widelimit._support.errors import InputError


@dataclasses.dataclass(frozen=True, repr=False)
class Aggregate(Fixed):
    """Gives each node the sum over its incoming edges, of the edge's weight times its source.

    A network with this layer takes its inputs from `graph_inputs` (Du et al., 2019).
    """

    _mixes_positions = True

    def _output(self, *inputs: Signal) -> Signal:
        if len(inputs[0].positions) != 1:
            raise InputError("it needs the graph's nodes. Put it before any pooling or Flatten.")
        return inputs[0]


def graph_inputs(features: Tensor, adjacency: Tensor) -> Tensor:
    """The `x` for a network with `Aggregate` layers: each node's features, then its edges.

    Parameters
    ----------
    features
        Shape (graphs, nodes, channels). Pad smaller graphs with nodes that have no edges.
    adjacency
        Shape (graphs, nodes, nodes), or (nodes, nodes) for one graph shared by all inputs. Entry
        (i, j) is the weight of the edge from i to j. Add the identity for self-loops.

    Returns
    -------
    Shape (graphs, nodes, channels + nodes). It is a NumPy array, unless either argument takes
    gradients.
    """
    xp: Any = np
    if traced := [each for each in (features, adjacency) if is_traced(each)]:
        xp = namespace(*traced)
        features, adjacency = like(features, traced[0]), like(adjacency, traced[0])
    else:
        features = checks.finite_array(features, "features")
        adjacency = checks.finite_array(adjacency, "adjacency")
    shape = (*features.shape[:2], *features.shape[1:2])
    if features.ndim != 3 or adjacency.shape not in (shape, shape[1:]):
        raise InputError(
            f"features has shape {features.shape} and adjacency {adjacency.shape}. Give them the "
            "shapes (graphs, nodes, channels) and (graphs, nodes, nodes)."
        )
    return xp.concat([features, xp.broadcast_to(adjacency, shape)], axis=-1)


def feature_shape(shape: Shape) -> Shape:
    """That of one graph's features, from that of its part of `graph_inputs`."""
    if len(shape) != 2 or shape[1] <= shape[0]:
        raise InputError(
            f"net aggregates over edges, but each input in x has shape {shape}, which leaves no "
            "room for them. Pass layers.graph_inputs(features, adjacency)."
        )
    return shape[0], shape[1] - shape[0]
