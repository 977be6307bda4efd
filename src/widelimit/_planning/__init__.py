"""The width that a tolerance needs."""

from widelimit._planning.width import RequiredWidth, plan_width, required_width
