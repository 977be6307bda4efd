"""The one graph that every network lowers to, and what follows from its structure alone."""

from widelimit._graph.graph import Graph, Node
from widelimit._graph.lowering import check_network, lower
from widelimit._graph.patterns import as_mlp, is_gaussian
