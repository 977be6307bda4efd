"""Finite networks after gradient descent, and how far they then are from their limit."""

from widelimit._training.public import safe_learning_rate, trained_distance
from widelimit._training.results import TrainedDistance, WidthRange
