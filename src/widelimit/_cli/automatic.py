"""What predict chooses by itself, and the notice of each choice."""

from typing import TYPE_CHECKING, Any

import widelimit as wl
from widelimit._cli.options import NetworkOptions
from widelimit._cli.terminal import notice

if TYPE_CHECKING:
    from widelimit._limit.inference.choice import Choice
    from widelimit._tables import PredictionTables

_MOST_EXACT_ROWS = 20_000  # Their kernel takes 3.2 GB, and its factor about a minute.


def inducing_for(rows: int) -> int | None:
    from widelimit._limit.inference.fitting import USUAL_INDUCING

    return USUAL_INDUCING if rows > _MOST_EXACT_ROWS else None


def announce_if_sparse(model: Any, rows: int) -> None:
    if model.inducing:
        notice(
            f"An exact fit on {rows:,} rows would be slow or too large, so this is the sparse "
            f"approximation, with {model.inducing:,} inducing rows. For another number, give "
            "--inducing N."
        )


def kept_settings(flags: NetworkOptions) -> set[str]:
    kept = {"depth" if name == "hidden" else name for name in flags.given}
    return kept | {"depth", "activation"} if flags.model else kept


def announce_choice(choice: "Choice", data: "PredictionTables") -> None:
    from widelimit._support.constancy import is_constant
    from widelimit._tables.records import quoted

    if data.task == "regression" and is_constant(data.targets):  # A single class is refused.
        notice("The target is constant, so nothing was tuned, and the deviations mean nothing.")
        return
    notice(f"Chose {_described(choice.net)}, by leave-one-out error on {choice.rows:,} rows.")
    if choice.scales is not None and choice.scales.max() > 1.2 * choice.scales.min():
        least, most = (
            f"{choice.scales[at]:.2g} ({quoted(data.columns[at])})"
            for at in (choice.scales.argmin(), choice.scales.argmax())
        )
        notice(
            f"Scaled the features by factors from {least} to {most}. The fit can bend more along "
            "those with larger ones."
        )


def _described(net: Any) -> str:
    from widelimit._networks.graph.rescaling import mean_variances
    from widelimit._support.phrases import counted

    variances = "weight variance {:.3g} and bias variance {:.3g}".format(*mean_variances(net))
    if not isinstance(net, wl.MLP):
        return f"a mean {variances}"
    return f"{counted(len(net.hidden), f'hidden {net.activation} layer')}, with {variances}"
