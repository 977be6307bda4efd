"""How far finite networks are from their limit after gradient descent."""

from widelimit._distance.trained.public import trained_distance
from widelimit._distance.trained.results import TrainedDistance, WidthRange
