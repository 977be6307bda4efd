"""The errors for the parts of neural-tangents that are not here."""

from collections.abc import Callable
from typing import Any, NoReturn

from widelimit._support.errors import NotCoveredError


class LeftOutError(NotCoveredError, NotImplementedError):
    """neural-tangents has this feature, and `widelimit.compat` does not."""


class LeftOutNameError(LeftOutError, AttributeError):
    """The same for a name, so that `hasattr` and `from ... import` treat it as missing."""


def left_out(what: str, remedy: str = "", kind: type[LeftOutError] = LeftOutError) -> LeftOutError:
    return kind(f"widelimit.compat leaves out {what}. {remedy}".rstrip())


def refusing_names(owner: str, remedies: dict[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `owner`. Each key of `remedies` is some names, with spaces between."""

    def refuse(name: str) -> NoReturn:
        for names, remedy in remedies.items():
            if name in names.split():
                raise left_out(name, remedy, LeftOutNameError)
        raise AttributeError(f"{owner!r} has no attribute {name!r}")

    return refuse


def refuse_keywords(function: str, keywords: dict[str, Any]) -> None:
    """For the keywords that remain after `function` has taken those it knows."""
    for name, value in keywords.items():
        if name != "mask_constant":
            raise left_out(f"the argument {name} of {function}", "No layer here would read it.")
        if value is not None:
            raise left_out("masks (mask_constant)", "Give all inputs the same length.")
