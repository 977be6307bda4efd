"""Reads, writes and samples PyTorch modules. PyTorch itself is imported only by a call."""

from widelimit._torch.public import from_torch, to_torch
from widelimit._torch.running.empirical import empirical_ntk
from widelimit._torch.running.model import TorchModel
