"""The width that a tolerance needs."""

from widelimit._distance.planning.public import RequiredWidth, required_width
