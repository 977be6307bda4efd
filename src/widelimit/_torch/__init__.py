"""Reads PyTorch modules. PyTorch itself is imported only when one is read."""

from widelimit._torch.convert import from_torch
