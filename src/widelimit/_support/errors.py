"""The errors and the warning that the package raises."""

import importlib
import inspect
import warnings
from types import ModuleType

from widelimit.stored import stored_by_name


@stored_by_name
class WidelimitError(Exception):
    """Base of every error that widelimit raises on purpose."""


class InputError(WidelimitError, ValueError):
    """An argument or a file cannot be used. The message names it, and the remedy."""


class NotCoveredError(InputError):
    """The arguments are valid, but the theorem or method does not apply to them."""


class ResourceError(InputError):
    """The work would need more memory or time than is allowed."""


class ConvergenceError(InputError):
    """A numerical method did not reach its stated accuracy."""


class FloatRangeError(InputError):
    """A value on the way to the result overflows or underflows float64."""


class MissingExtraError(WidelimitError, ImportError):
    """An optional dependency is not installed."""


@stored_by_name
class AccuracyWarning(UserWarning):
    """A result is less accurate than the documentation states."""


def warn_accuracy(message: str) -> None:
    """Warns at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("widelimit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AccuracyWarning, stacklevel=level)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which comes with the extra [{extra}]. "
            f'In your clone of widelimit, run: pip install ".[{extra}]"'
        ) from error
