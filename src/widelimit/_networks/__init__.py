"""Networks as frozen data. No arithmetic happens here."""

from typing import TypeAlias

from widelimit._networks.layers import Sequential
from widelimit._networks.mlp import MLP

Network: TypeAlias = MLP | Sequential
