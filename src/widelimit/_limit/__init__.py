"""The infinitely wide network: its kernels, draws from it, and its predictions."""
