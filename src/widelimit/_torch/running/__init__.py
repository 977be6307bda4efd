"""Runs users' modules as they are: their outputs, features and gradients."""
