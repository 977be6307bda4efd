"""Networks as frozen data, and their shapes. No arithmetic happens here."""

from widelimit._networks.mlp import MLP
from widelimit._networks.structure import Network, Node, check_network, lower

__all__ = ["MLP", "Network", "Node", "check_network", "lower"]
