"""The opening table of a report: a distance and a width for each question."""

from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._studies.report.findings import Answer, Findings, joint_answer
from widelimit._studies.report.questions import QUESTIONS
from widelimit._studies.report.wording import (
    MOST_WIDTH,
    percent,
    percent_range,
    plain_stack,
    width_in_words,
)
from widelimit._support import phrases


def answers(report: Findings) -> dict[str, Answer]:
    """A report that was stored without them still has the one for all rows together."""
    if report.answers is None and report.distance:
        return {"joint": joint_answer(report.distance, report.required_width)}
    return report.answers or {}


def is_from_limit(report: Findings) -> bool:
    """Otherwise the Gaussian of comparison has this width's variances, and the limit has others."""
    if network := report._subject.network:
        return not has_default_biases(network.graph)
    return "outputs" not in answers(report) or bool(answers(report)["outputs"].limit_kind)


def shows_shape(report: Findings) -> bool:
    """Only a family of modules can have variances that are far from the limit's."""
    has_shape = any(each.shape is not None for each in answers(report).values())
    return has_shape and not report._subject.network


def distance_heading(report: Findings) -> str:
    return "Distance from the limit" if is_from_limit(report) else "Distance from a Gaussian"


def tolerance(report: Findings) -> float:
    return report.tolerance or (report.required_width.tolerance if report.required_width else 0.01)


def rows_after_data(report: Findings, question: str) -> int:
    """How many were conditioned or trained on. 0 for a question about the initialisation."""
    if not (subset := report.subset):
        return 0
    return len({"posterior": subset.conditioned, "trained": subset.trained}.get(question, ()))


def label(report: Findings, question: str) -> str:
    rows = rows_after_data(report, question) or report.inputs.rows_used
    network = report._subject.network
    text = QUESTIONS[question].label.format(rows=f"{rows:,} rows" if rows > 1 else "outputs")
    # A report stored by version 1.2 may hold the joint distance of the network's Gaussian twin.
    is_twin = question == "joint" and network and not is_gaussian(network.graph)
    return f"{text}, if the weights were Gaussian" if is_twin else text


def table(report: Findings) -> list[tuple[str, ...]]:
    """The headings, then a row for each question."""
    rows: list[tuple[str, ...]] = [
        ("", distance_heading(report), "Shape alone", f"Width for {100 * tolerance(report):g}%")
    ]
    for question, answer in answers(report).items():
        # On one row with one output, the joint distance is that of one output.
        if question != "joint" or not _repeats_one_output(report):
            rows.append(
                (label(report, question), _distance(answer), _shape(answer), _width(answer))
            )
    return rows if shows_shape(report) else [(*row[:2], row[3]) for row in rows]


def _repeats_one_output(report: Findings) -> bool:
    stack = plain_stack(report)
    is_single = stack is not None and stack.outputs == report.inputs.rows_used == 1
    return is_single and "outputs" in answers(report)


def is_exact(answer: Answer) -> bool:
    low, high = answer.relative_range
    return high - low <= 1e-3 * answer.relative and answer.kind not in ("sampled", "unresolved")


def is_resolved(answer: Answer) -> bool:
    """A distance that is too small to show needs no resolving."""
    return answer.kind != "unresolved" or answer.relative_range[1] < phrases.LEAST_SHOWN


def _distance(answer: Answer) -> str:
    value, ends = percent(answer.relative), percent_range(*answer.relative_range)
    if not is_resolved(answer):
        return f"not resolved ({ends})"
    if is_exact(answer):
        return f"{value} (exact)"
    return value if ends == value else f"{value} ({ends})"


def _shape(answer: Answer) -> str:
    if answer.shape is None or not answer.shape_range:
        return ""
    low, high = answer.shape_range
    return phrases.percent(answer.shape) if low or not high else percent_range(low, high)


def _width(answer: Answer) -> str:
    low, high = answer.width_range or (1, None)
    if answer.floor:
        return f"none: levels off at {phrases.percent(answer.floor)}"
    if (answer.width or low) > MOST_WIDTH:
        return width_in_words(answer.width or low)
    if not answer.width_range or is_exact(answer):
        return f"{answer.width:,}" if answer.width else "none found"
    ends = f"{low:,} to {high:,}" if high and high <= MOST_WIDTH else f"{low:,} or more"
    if low == 1 and high and 1 < high <= MOST_WIDTH and answer._sampled_up_to:
        return f"at most {high:,}"  # The estimate may be no more than the narrowest sample.
    if answer.width:
        return f"{answer.width:,} ({ends})"
    return ends if high else "not resolved" + (f" ({ends})" if low > 1 else "")
