"""Reads, writes and samples PyTorch modules. PyTorch itself is imported only by a call."""

from widelimit._torch.convert import from_torch
from widelimit._torch.export import to_torch
from widelimit._torch.model import TorchModel
from widelimit._torch.sampled_kernels import sample_kernels
from widelimit._torch.tangent import empirical_ntk
