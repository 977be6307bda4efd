"""The sentences that open a report: its health, its verdict and its advice."""

from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._studies.report.findings import Answer, Findings
from widelimit._studies.report.table import (
    answers,
    is_exact,
    is_from_limit,
    is_resolved,
    label,
    rows_after_data,
    shows_shape,
    table,
    tolerance,
)
from widelimit._studies.report.wording import (
    MOST_WIDTH,
    percent,
    percent_range,
    plain_stack,
    setting,
)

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
_SHAPE_ALONE = (
    "The shape alone is the distance from the Gaussian of this width's mean and variance."
)
_SUBJECTS = {
    "outputs": "one output of this network",
    "differences": "a difference",
    "joint": "this network",
}
_NEAR = 2  # A width within this factor of one that was sampled does not count as extrapolated.


def meaning(report: Findings) -> str:
    return _MEANING if is_from_limit(report) else _MEANING_OF_SHAPE


def health(report: Findings) -> list[str]:
    """What is wrong with the initialisation, if anything is."""
    if not (found := report.initialization) or found.passed:
        return []
    return [
        "The initialisation is not healthy. Mend it before you choose a width.",
        *found.problems,
    ]


def scope(report: Findings) -> str:
    if not _after_data(report):
        return "These concern the network at initialisation, not training."
    text = "After data, a distance is a share of the limit's remaining deviation at other rows."
    if not report._subject.network and "trained" in answers(report):
        text = "After training, the distance is from the model's own linearisation, at other rows."
    return f"{text} The rest concern the network at initialisation."


def _after_data(report: Findings) -> dict[str, Answer]:
    return {name: each for name, each in answers(report).items() if rows_after_data(report, name)}


def verdict(report: Findings) -> str:
    sentences = [_at_initialisation(report)]
    for name, answer in _after_data(report).items():
        assert report.subset
        others = report.inputs.rows - len(report.subset.tests)
        is_few = 2 * rows_after_data(report, name) <= others
        caveat = f"; on all {report.inputs.rows:,} it can be much further" if is_few else ""
        how_far = _how_far(answer, "away")
        sentences.append(f"{label(report, name)} it is {how_far}{caveat}.")
    return " ".join(sentences)


def _how_far(answer: Answer, from_what: str) -> str:
    if not is_resolved(answer):
        return f"not resolved ({percent_range(*answer.relative_range)})"
    value = percent(answer.relative)
    about = "about " if value[0].isdigit() and not is_exact(answer) else ""
    return f"{about}{value} {from_what}".strip()


def _at_initialisation(report: Findings) -> str:
    """It rests on the questions whose answers do not depend on the number of rows."""
    found = answers(report)
    chosen = {name: each for name, each in found.items() if name in MARGINAL_QUESTIONS}
    if not (chosen := chosen or {name: found[name] for name in found if name == "joint"}):
        return "No distance is available for this network; the notes say why."
    if not any(answer.relative_range[1] for answer in chosen.values()):
        if report.limit and report.limit.size:
            return "This network's outputs are exactly Gaussian, at any width."
        return (
            "This network's outputs do not vary between draws, as with a last layer or inputs of "
            "zeros. They are exactly Gaussian only in the sense that a constant is."
        )
    (name, first), *others = chosen.items()
    if is_resolved(first):
        how_far = _how_far(first, f"from {_reference(report, first)}")
        text = f"At initialisation, {_SUBJECTS[name]} is {how_far}"
    else:
        text = f"At initialisation, the distance of {_SUBJECTS[name]} is {_how_far(first, '')}"
    for _, each in others:
        noun = "a difference" if is_resolved(each) else "that of a difference"
        text += f", and {noun} is {_how_far(each, '' if is_resolved(first) else 'away')}"
    if any(each.kind == "extrapolated" for key, each in chosen.items() if key != "joint"):
        text += ", as extrapolated from narrower networks"
    if report._subject.width is None and all(each.width for each in chosen.values()):
        return f"{text}."
    text = f"{text}. {_recommendation(report, list(chosen.values()))}"
    if report.answers and "differences" not in found and (report._x != report._x[0]).any():
        text += " Differences may need far more; the notes say why they are missing."
    return text


def _reference(report: Findings, answer: Answer) -> str:
    """What the distance is measured from."""
    if not is_from_limit(report):
        return "a Gaussian"
    if answer.limit_kind == "not gaussian" or (answer.exponent and answer.floor):
        return "the Gaussian of its limit's variance"
    return "its Gaussian limit" if answer.limit_kind in (None, "gaussian") else "its limit"


def _recommendation(report: Findings, chosen: list[Answer]) -> str:
    """The upper end of the highest range, so that the width serves unless that range fails."""
    goal, them = f"{100 * tolerance(report):g}%", "both" if len(chosen) > 1 else "it"
    is_within = all(each.relative_range[1] <= tolerance(report) for each in chosen)
    unmet = [each for each in chosen if not _safe_width(each)]
    # The highest floor says most, and after that an answer that has no width at all.
    if worst := max(unmet, key=lambda each: (each.floor or 0, not each.width), default=None):
        why = "" if worst.width else f" {worst.width_method}"
        if is_within:
            return f"It is within {goal} at this width.{why}"
        if worst.floor or not worst.width_range:
            return f"No width is found that brings {them} within {goal}.{why}"
        least = max(each.width_range[0] for each in chosen if each.width_range)
        if least > MOST_WIDTH:
            return f"No width below a million brings {them} within {goal}."
        known = f", but it is at least {least:,}" if least > 1 else ""
        return f"The width that brings {them} within {goal} is not resolved{known}.{why}"
    most = max(chosen, key=_safe_width)
    if (width := _safe_width(most)) > MOST_WIDTH:
        return f"No practical width brings {them} within {goal}: it may take over a million."
    if not report._subject.network:
        least = max((each.width_range or (width,))[0] for each in chosen)
        need = f"the model needs a width of {'at most ' if least == 1 < width else ''}{width:,}"
    elif plain_stack(report):
        need = f"the hidden layers need a width of {width:,}"
    else:
        need = (
            f"the narrowest hidden layer needs a width of {width:,}, with the others in proportion"
        )
    if most._sampled_up_to and width > _NEAR * most._sampled_up_to:
        need += f" (extrapolated from width {most._sampled_up_to:,})"
    if is_within:
        return f"That is wide enough: to keep {them} within {goal}, {need}."
    return f"To bring {them} within {goal}, {need}."


def _safe_width(answer: Answer) -> int:
    """0 if there is none."""
    return (answer.width_range[1] if answer.width_range else answer.width) or 0


def about_the_limit(report: Findings) -> str | None:
    """For a family of modules: what its limit is, and what makes the two distances differ."""
    found = [each for each in answers(report).values() if each.limit_kind]
    if not shows_shape(report) or not any(each.relative_range[1] for each in found):
        return None
    sentences = [_SHAPE_ALONE]
    if difference := next((each._difference for each in found if each._difference), None):
        sentences.append(f"The limit is further, because {difference}.")
    elif all(map(is_resolved, found)):
        sentences.append("These are close to the limit's, so the two distances nearly agree.")
    decided = [each for each in found if each.limit_kind != "undecided"]
    if exponent := next((each.exponent for each in decided if each.exponent), None):
        change = "diverges" if exponent > 0 else "vanishes"
        what = "outputs" if found[0].exponent else "differences"
        sentences.append(
            f"The standard deviation of the {what} {change} as width^{exponent:g}, which is "
            "divided out before they are compared."
        )
    said = verdict(report)
    obstacles = dict.fromkeys(each._obstacle for each in found if each._obstacle not in said)
    return " ".join([*sentences, *obstacles])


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
    sizes = [max(len(row[column]) for row in rows) + 2 for column in range(len(rows[0]))]
    lines = ["  " + "".join(map(str.ljust, row, sizes)).rstrip() for row in rows]
    about = [f"{name}: {text}" for name, text in setting(report)]
    sentences = filter(
        None, [scope(report), verdict(report), advice(report), about_the_limit(report)]
    )
    return "\n".join([*health(report), TITLE, *lines, *sentences, *about, *remarks(report)])
