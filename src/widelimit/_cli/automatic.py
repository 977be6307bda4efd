"""The choices of predict --auto, each with its notice."""

from typing import TYPE_CHECKING, Any

import widelimit as wl
from widelimit._cli.options import NetworkOptions
from widelimit._cli.terminal import notice

if TYPE_CHECKING:
    from widelimit._inference.choice import Choice
    from widelimit._support.parallel import Runner
    from widelimit._tables import PredictionTables

_MOST_EXACT_ROWS = 20_000  # Their kernel takes 3.2 GB, and its factor about a minute.
_MOST_NAMED = 8


def inducing_for(rows: int) -> int | None:
    from widelimit._inference.fitting import USUAL_INDUCING

    if rows <= _MOST_EXACT_ROWS:
        return None
    notice(
        f"An exact fit on {rows:,} rows would be slow or too large, so this is the sparse "
        f"approximation, with {USUAL_INDUCING:,} inducing rows. For another number, give "
        "--inducing N."
    )
    return USUAL_INDUCING


def choose(
    net: Any, x: Any, data: "PredictionTables", kernel: str, flags: NetworkOptions, runner: "Runner"
) -> "Choice":
    from widelimit._inference.choice import choose_network
    from widelimit._inference.fitting import labelled_rows
    from widelimit._inference.training import checked_rows

    kept = {"depth" if name == "hidden" else name for name in flags.given}
    kept |= {"depth", "activation"} if flags.model else set()
    rows = (checked_rows if data.task == "regression" else labelled_rows)(net, x, data.targets)
    choice = choose_network(net, rows, kernel, kept, runner)
    notice(f"Chose {_described(choice.net)}, by leave-one-out error on {choice.rows:,} rows.")
    if choice.scales is not None and len(set(data.columns)) > 1:
        notice(
            f"Each column's share of the first layer's input: {_shares(choice, x, data.columns)}."
        )
    return choice


def _described(net: Any) -> str:
    from widelimit._graph.rescaling import mean_variances
    from widelimit._support.phrases import counted

    variances = "weight variance {:.3g} and bias variance {:.3g}".format(*mean_variances(net))
    if not isinstance(net, wl.MLP):
        return f"a mean {variances}"
    return f"{counted(len(net.hidden), f'hidden {net.activation} layer')}, with {variances}"


def _shares(choice: "Choice", x: Any, columns: tuple[str, ...]) -> str:
    import collections

    from widelimit._tables.records import quoted

    totals: dict[str, float] = collections.defaultdict(float)
    for name, variance in zip(columns, choice.inputs(x.std(axis=0)) ** 2, strict=True):
        totals[name] += variance
    ranked, whole = sorted(totals, key=lambda name: -totals[name]), sum(totals.values()) or 1
    shown = ", ".join(f"{quoted(name)} {totals[name] / whole:.0%}" for name in ranked[:_MOST_NAMED])
    return shown + (f" and {len(ranked) - _MOST_NAMED} more" if ranked[_MOST_NAMED:] else "")
