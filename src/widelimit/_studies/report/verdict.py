"""The opening of a report: its table, its verdict and its advice."""

from typing import NamedTuple

from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._studies.report.findings import Answer, Findings, joint_answer
from widelimit._studies.report.questions import QUESTIONS
from widelimit._studies.report.wording import down, number, plain_stack, setting, up

TITLE = "Wide enough for what?"
_MEANING = (
    "As its layers widen, a random network's outputs become a Gaussian process. A distance is how "
    "far they must be moved, in root mean square, to follow it exactly, as a share of their own "
    "size. Ranges hold at about 99%."
)
_MEANING_OF_SHAPE = (
    "A distance is how far the outputs must be moved, in root mean square, to follow the Gaussian "
    "that has this width's variances, as a share of their size. Ranges hold at about 99%."
)
_SUBJECTS = {
    "outputs": "one output of this network",
    "differences": "a difference",
    "joint": "this network",
}


class TableRow(NamedTuple):
    question: str
    distance: str
    width: str


def answers(report: Findings) -> dict[str, Answer]:
    """A report that was stored without them still has the one for all rows together."""
    if report.answers is None and report.distance:
        return {"joint": joint_answer(report.distance, report.required_width)}
    return report.answers or {}


def _is_from_limit(report: Findings) -> bool:
    """Otherwise the Gaussian of comparison has this width's variances, and the limit has others."""
    network = report._subject.network
    return network is not None and not has_default_biases(network.graph)


def distance_heading(report: Findings) -> str:
    return "Distance from the limit" if _is_from_limit(report) else "Distance from a Gaussian"


def meaning(report: Findings) -> str:
    return _MEANING if _is_from_limit(report) else _MEANING_OF_SHAPE


def tolerance(report: Findings) -> float:
    return report.tolerance or (report.required_width.tolerance if report.required_width else 0.01)


def percent(relative: float) -> str:
    return f"{number(100 * relative)}%"


def label(report: Findings, question: str) -> str:
    rows, network = report.inputs.rows_used, report._subject.network
    text = QUESTIONS[question].label.format(rows=f"{rows:,} rows" if rows > 1 else "outputs")
    # A report stored by version 1.2 may hold the joint distance of the network's Gaussian twin.
    is_twin = question == "joint" and network and not is_gaussian(network.graph)
    return f"{text}, if the weights were Gaussian" if is_twin else text


def table(report: Findings) -> list[TableRow]:
    """The headings, then a row for each question."""
    rows = [TableRow("", distance_heading(report), f"Width for {100 * tolerance(report):g}%")]
    for question, answer in answers(report).items():
        # On one row with one output, the joint distance is that of one output.
        if question != "joint" or not _repeats_one_output(report):
            rows.append(TableRow(label(report, question), _distance(answer), _width(answer)))
    return rows


def _repeats_one_output(report: Findings) -> bool:
    stack = plain_stack(report)
    is_single = stack is not None and stack.outputs == report.inputs.rows_used == 1
    return is_single and "outputs" in answers(report)


def _is_exact(answer: Answer) -> bool:
    low, high = answer.relative_range
    return high - low <= 1e-3 * answer.relative and answer.kind != "sampled"


def _distance(answer: Answer) -> str:
    low, high = answer.relative_range
    ends = "exact" if _is_exact(answer) else f"{down(100 * low)}% to {up(100 * high)}%"
    return f"{percent(answer.relative)} ({ends})"


def _width(answer: Answer) -> str:
    if not answer.width_range or _is_exact(answer):
        return f"{answer.width:,}" if answer.width else "none found"
    low, high = answer.width_range
    ends = f"{low:,} to {high:,}" if high else f"{low:,} or more"
    return f"{answer.width:,} ({ends})" if answer.width else ends


def scope(report: Findings) -> str:
    if not (after := _after_data(report)) or not report.subset:
        return "These concern the network at initialisation, not training."
    counts = {"posterior": len(report.subset.conditioned), "trained": len(report.subset.trained)}
    uses = " and ".join(f"{label(report, name).split()[1]} uses {counts[name]}" for name in after)
    if report.limit is None:
        return (
            f"Of the rows, {uses}, at random; that distance is from the model's own linearisation, "
            "at other rows. The rest concern the network at initialisation."
        )
    return (
        f"Of the rows, {uses}, at random; those distances are shares of the limit's remaining "
        "deviation at other rows. The rest concern the network at initialisation."
    )


def _after_data(report: Findings) -> dict[str, Answer]:
    return {
        name: each for name, each in answers(report).items() if name in ("posterior", "trained")
    }


def verdict(report: Findings) -> str:
    after = [
        f"{label(report, name)} it is about {percent(each.relative)} away."
        if each.relative_range[0]
        else f"{label(report, name)} it is at most {up(100 * each.relative_range[1])}% away."
        for name, each in _after_data(report).items()
    ]
    return " ".join([_at_initialisation(report), *after])


def _at_initialisation(report: Findings) -> str:
    """It rests on the questions whose answers do not depend on the number of rows."""
    found = answers(report)
    chosen = {name: each for name, each in found.items() if name in MARGINAL_QUESTIONS}
    if not (chosen := chosen or {name: found[name] for name in found if name == "joint"}):
        return "No distance is available for this network; the notes say why."
    if not any(answer.relative_range[1] for answer in chosen.values()):
        return "This network's outputs are exactly Gaussian, at any width."
    (name, first), *others = chosen.items()
    distance = f"{_about(first)}{percent(first.relative)}"
    gaussian = "its Gaussian limit" if _is_from_limit(report) else "a Gaussian"
    text = f"At initialisation, {_SUBJECTS[name]} is {distance} from {gaussian}"
    text += "".join(
        f", and a difference {_about(each)}{percent(each.relative)}" for _, each in others
    )
    goal, them = f"{100 * tolerance(report):g}%", "both" if others else "it"
    if unmet := next((each for each in chosen.values() if each.width is None), None):
        if all(each.relative <= tolerance(report) for each in chosen.values()):
            return f"{text}. It is within {goal} at this width. {unmet.width_method}"
        return f"{text}. No width is found that brings {them} within {goal}. {unmet.width_method}"
    most = max(chosen.values(), key=lambda each: each.width or 0)
    width = f"a width of {_about(most)}{most.width:,}"
    if report._subject.width is None:
        return f"{text}."
    if report.limit is None:
        need = f"the model needs {width}"
    elif plain_stack(report):
        need = f"the hidden layers need {width}"
    else:
        need = f"the narrowest hidden layer needs {width}, with the others in proportion"
    if report.answers and "differences" not in found and (report._x != report._x[0]).any():
        missing = "Differences may need far more; the notes say why they are missing."
        return f"{text}. To have it within {goal}, {need}. {missing}"
    if all(each.relative <= tolerance(report) for each in chosen.values()):
        return f"{text}. That is wide enough: to keep {them} within {goal}, {need}."
    return f"{text}. To bring {them} within {goal}, {need}."


def _about(answer: Answer) -> str:
    return "" if _is_exact(answer) else "about "


def named(layers: tuple[str, ...]) -> str:
    return ", ".join(layers) if len(layers) < 4 else f"{layers[0]}, …, {layers[-1]}"


def advice(report: Findings) -> str | None:
    if (effects := report.layer_effects) is None:
        return None
    what = {"joint": "the joint distance", "outputs": "one output's distance"}.get(
        effects.question, "the distance of differences"
    )
    values = [each.relative for each in effects.doubled]
    change = f"takes {what} from {percent(effects.relative)} to"
    if effects.best is None:
        span = " or up to ".join(dict.fromkeys([percent(min(values)), percent(max(values))]))
        return f"No layer stands out as the one to widen: doubling one {change} {span}."
    layers, them = ("layers", "them") if len(effects.best) > 1 else ("layer", "it")
    least = percent(min(values))
    return f"Widen {layers} {named(effects.best)} first: doubling {them} {change} {least}."


def remarks(report: Findings) -> list[str]:
    """Why a row has no single width, unless the verdict says so, and the report's notes."""
    said, found = verdict(report), answers(report)
    unmet = {name: each.width_method for name, each in found.items() if each.width is None}
    reasons = [f"{label(report, name)}: {why}" for name, why in unmet.items() if why not in said]
    return [*reasons, *report.notes]


def plain_text(report: Findings) -> str:
    rows = table(report)
    sizes = [max(len(row[column]) for row in rows) + 2 for column in range(3)]
    lines = ["  " + "".join(map(str.ljust, row, sizes)).rstrip() for row in rows]
    about = [f"{name}: {text}" for name, text in setting(report)]
    sentences = filter(None, [scope(report), verdict(report), advice(report)])
    return "\n".join([TITLE, *lines, *sentences, *about, *remarks(report)])
