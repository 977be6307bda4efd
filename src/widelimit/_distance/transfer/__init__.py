"""The best learning rate of a user's own training, as a function of the width."""

from widelimit._distance.transfer.public import learning_rate_transfer
from widelimit._distance.transfer.results import LearningRateTransfer
