"""From a network to a PyTorch module."""
