"""The one graph that every network lowers to, and what follows from its structure alone."""

from widelimit._networks.graph.graph import Graph, Node
from widelimit._networks.graph.lowering import check_network, lower
from widelimit._networks.graph.patterns import as_mlp, is_gaussian
