"""The wording of what `from_torch` cannot convert."""

from widelimit._support.errors import NotCoveredError


class Unsupported(Exception):
    """A reason that still lacks its position. It continues "Cannot convert module[2]: "."""


def require(holds: object, setting: str) -> None:
    if not holds:
        raise Unsupported(f"it is supported only with {setting}.")


def refusal(where: str, reason: object) -> NotCoveredError:
    return NotCoveredError(
        f"Cannot convert {where}: {reason} A module that cannot be converted can still be "
        "sampled, as a TorchModel."
    )


def summary(error: BaseException) -> str:
    """An exception from the user's code or from PyTorch, in one line."""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
