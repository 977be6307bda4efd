"""The width that a tolerance needs."""

from widelimit._planning.width import RequiredWidth, plan_width, required_width

__all__ = ["RequiredWidth", "plan_width", "required_width"]
