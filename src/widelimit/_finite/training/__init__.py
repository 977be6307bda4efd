"""Gradient descent on finite networks, and the limit's after the same steps."""
