"""The width that a tolerance needs."""

from widelimit._distance.planning.width import RequiredWidth, plan_width, required_width
