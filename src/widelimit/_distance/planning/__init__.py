"""The width that a tolerance needs."""
