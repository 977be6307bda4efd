"""The limit of a family of PyTorch modules, from samples at several widths."""
