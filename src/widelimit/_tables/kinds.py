"""Settles from the training rows whether a column holds quantities or labels, and which labels."""

import collections
import itertools
import re

import numpy as np
from scipy.special import fdtrc

from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._tables import numerals, selection
from widelimit._tables.numerals import is_missing, is_number, number, split_amount
from widelimit._tables.records import Column, Sheet, column_name, folded, grouped, listed, quoted

TASKS = {False: "regression", True: "classification"}  # By whether the target is text.
_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d\d?[- ][A-Z][a-z]+[- ]\d{2,4}|[A-Z][a-z]+ \d\d?, \d{4})"
    r"([ T].*)?"
)
# Whatever its currency, a price has two decimals or a familiar sign.
_PRICE = re.compile(r"\D*\d[\d., ]*[.,]\d\d\D*|-?[$€£¥].*\d|\d.*[$€£¥%]")
_BOUND = re.compile(r"([<>]=?|[≤≥]) ?\d+|\d+ ?\+|\d+ or (more|less|fewer)")  # Such as 3+.
_FEW_LABELS = 10  # More different whole numbers are a quantity.
MOST_CATEGORIES = 50  # In one column. The rarer ones share a feature.
_ROWS_PER_CLASS = 5  # Numbers that repeat less than this on average are no classes.
_MOST_GAPS = 0.1  # A spelling such as NA that fills more of a column may well be a label.
_SAMPLED = 10_000  # The rows that settle a column's kind.
_FLOAT_DIGITS = 15  # Longer codes may differ and yet share a float.
_ROWS_PER_CODE = 3  # Fewer give no mean with an error.
_FEWEST_CODES = 8  # Fewer can be in order by chance.
_CHANCE = 1e-8  # The p-value for means that differ. It is small, since every column is tried.
_CLEAR = 3  # The means' variance must also be this many times their squared error.
_JUMP_SHARE = 0.2  # Of the steps, in number and in size. A quantity may jump too, but less.


def settle_target(sheet: Sheet, goal: Column, task: str) -> None:
    """Make it text if it holds classes. The `task` "as written" takes all numbers as numbers."""
    name, known = quoted(goal.name), goal.values[sheet.rows][np.isfinite(goal.values[sheet.rows])]
    count, flaw = len(np.unique(known)), _settle_kind(sheet, goal)
    repeats = count == 2 or len(known) >= _ROWS_PER_CLASS * count
    are_whole = count > 1 and not (known % 1).any() and not re.search(r"\W", goal.unit)
    labels = set(_labels(sheet, goal)) if goal.is_text and not goal.declared else ()
    if task in TASKS.values():
        goal.is_text = task == "classification"
    elif len(labels) > _FEW_LABELS and (flaw or all(map(_PRICE.fullmatch, labels))):
        raise InputError(
            f"the target {name} holds amounts as text, or text that hardly repeats, such as "
            f"{quoted(min(labels))}. Save plain numbers or, for classes, add --categories {name}."
        )
    elif not goal.is_text and are_whole and (repeats or count <= _FEW_LABELS):
        goal.is_text = task == "auto" and repeats and count <= _FEW_LABELS
        taken, other = TASKS[goal.is_text], TASKS[not goal.is_text]
        remedy = f"--task {other}" if task == "auto" else f"--categories {name}"
        sheet.note(
            f"The target {name} has {count} different whole numbers, and was taken for {taken}. "
            f"Add {remedy} if that is wrong."
        )
    if goal.is_text and count and goal.words.any() and not goal.declared:
        sheet.note(f"Took {quoted(goal.cell(int(goal.words.argmax())))} for a class among numbers.")
    if goal.is_text:
        _settle_labels(sheet, goal)


def settle_features(sheet: Sheet) -> None:
    """Choose the columns asked for, or else all that can help. Those of categories become text."""
    selection.choose_columns(sheet, lambda column: _settle_kind(sheet, column))
    for column in sheet.features:
        may_be_codes = sheet.options.categories is None and selection.ID_NAME.fullmatch(column.name)
        if may_be_codes and not column.is_text and _are_repeated(column.values[sheet.rows]):
            column.is_text = True
            sheet.note(f"Took {quoted(column.name)} for codes; --categories '' undoes that.")
        if column.is_text:
            _settle_labels(sheet, column)


def order_is_arbitrary(codes: Array, outcomes: Array) -> bool:
    """Whether standardised `outcomes` depend on repeated whole `codes`, but not on their order.

    An analysis of variance finds the columns whose means differ between codes. Along a quantity,
    neighbouring means are then far closer than any two; among codes they are not (von Neumann).
    """
    _, groups, counts = np.unique(codes, return_inverse=True, return_counts=True)
    used, distinct = (counts[groups] >= _ROWS_PER_CODE) & ~np.isnan(codes), len(counts)
    _, groups, counts = np.unique(codes[used], return_inverse=True, return_counts=True)
    if len(counts) < max(_FEWEST_CODES, distinct / 3) or not _are_repeated(codes):
        return False
    outcomes = outcomes[used].clip(-2, 2)  # Or a rare category would pass for a jump.
    means = np.array([np.bincount(groups, each) / counts for each in outcomes.T]).T
    squares = np.square(outcomes - means[groups]) + 1e-12
    # A mean's squared error, by the pooled variance or, if that is more, by each value's own.
    pooled = squares.sum(axis=0) / (len(groups) - len(counts)) * np.mean(1 / counts)
    noise = np.maximum(pooled, 1 / (counts * (counts - 1))[groups] @ squares / len(counts))
    apart = means.var(axis=0, ddof=1)
    chance = fdtrc(len(counts) - 1, len(groups) - len(counts), apart / noise)
    differ = (chance < _CHANCE) & (apart > _CLEAR * noise)
    steps = np.square(np.diff(means[:, differ], axis=0)).sum(axis=1) / 2
    near = np.sort(steps)[: -int(_JUMP_SHARE * len(steps))].mean()
    apart, noise = apart[differ].sum(), noise[differ].sum()
    return bool(near - noise > max(2 * noise, _JUMP_SHARE * (apart - noise)))


def _are_repeated(values: Array) -> bool:
    known = values[np.isfinite(values)]
    return not (known % 1).any() and 0 < 2 * len(np.unique(known)) <= len(known)


def _settle_kind(sheet: Sheet, column: Column) -> str | None:
    """Decide whether numbers mixed with words are text. Returns why it cannot help, if so."""
    if column.declared or (column.stored and column.doubt):  # Such as Parquet's lists.
        return None if column.declared else "unreadable"
    labels = _labels(sheet, column) if column.words.any() else []
    distinct = set(labels)
    if labels and not column.stored:
        figures = [x for x in distinct if is_number(x.strip("<>~≤≥()-")) or split_amount(x)]
        words, fractions = len(distinct) - len(figures), re.search(r"\d[.,]\d", " ".join(figures))
        # A few values that recur are labels, as in 0, 1, 2, 3+. Among many, a word is a slip.
        are_bounded = all(x.isdecimal() or _BOUND.fullmatch(x) for x in distinct)
        recur = are_bounded or column.words[sheet.rows].sum() > max(words, 1)
        most = MOST_CATEGORIES if are_bounded else _FEW_LABELS
        few = recur and len(distinct) <= min(most, len(labels) / 2)
        column.is_text = few or len(figures) <= words or (words > _FEW_LABELS and not fractions)
    if column.is_text:
        few_labels = 2 if len(distinct) == len(sheet.rows) else _FEW_LABELS
        if labels and all(map(_DATE.fullmatch, distinct)):
            return "date"
        return "identifier" if len(distinct) > max(few_labels, len(labels) / 2) else None
    known = column.values[sheet.rows][~column.missing[sheet.rows]]
    if not len(known) or selection.holds_dates(column):
        return "date" if len(known) else "empty"
    is_named = selection.ID_NAME.fullmatch(column.name) and len(sheet.columns) > 2
    numbers_rows = is_named and len(np.unique(known)) == len(known) > np.ptp(known) / 2
    return "identifier" if numbers_rows and not (known % 1).any() else None


def _labels(sheet: Sheet, column: Column) -> list[str]:
    sample = np.array(_as_text(column), object)[sheet.rows[:: len(sheet.rows) // _SAMPLED + 1]]
    return [label for label in sample if not is_missing(label) and label not in sheet.options.gaps]


def _as_text(column: Column) -> list[str]:
    if column.cells is None:
        return [repr(each).removesuffix(".0").replace("nan", "") for each in column.values.tolist()]
    return list(map(column_name, column.cells))


def _settle_labels(sheet: Sheet, column: Column) -> None:
    """Give each label of a training column its commonest spelling."""
    counts = collections.Counter(_as_text(column))
    known = [x for x, count in counts.most_common() if not _is_gap(x, count, column, sheet)]
    # Among words, case is an accident of typing. Among codes such as Aa and AA it may be meant.
    fold = folded if max(map(len, known), default=0) > 2 and not column.declared else str
    labels = grouped(known, lambda text: re.sub(r"(?<=\d)[.,]0*$", "", fold(text))).values()
    keep_apart = f"add --categories {quoted(column.name)}"
    if merged := next((alike for alike in labels if len(alike) > 1), None):
        remedy = f" If case matters, {keep_apart}." if len({*map(folded, merged)}) == 1 else ""
        sheet.note(f"Took labels such as {listed(merged)} for one class.{remedy}")
    similar = grouped((alike[0] for alike in labels), _meaning).values()
    if apart := next((alike for alike in similar if len(alike) > 1), None):
        if column is sheet.target and not column.declared and folded(apart[0]) == folded(apart[1]):
            raise InputError(f"{listed(apart)} differ in case. Spell them alike, or {keep_apart}.")
        sheet.note(f"Took labels such as {listed(apart)} for different classes.")
    _respell(column, dict.fromkeys(counts, "") | {x: alike[0] for alike in labels for x in alike})


def follow_labels(sheet: Sheet, column: Column, known: set[str]) -> None:
    """Give the labels of a test column the spellings that are `known` from training."""
    similar, spellings = grouped(known, _meaning), {}
    usual_gaps = not column.stored and (sheet.options.missing is None or not column.words.any())
    for text in sorted({*_as_text(column)} - known):
        if len(alike := similar.get(_meaning(text), [])) == 1:
            spellings[text] = alike[0]
        elif text in sheet.options.gaps or (usual_gaps and is_missing(text)):
            spellings[text] = ""
    if taken := [text for text in spellings if spellings[text]]:
        classes = listed([spellings[text] for text in taken])
        sheet.note(f"Took {listed(taken)} in {quoted(column.name)} for {classes}.")
    _respell(column, spellings)


def _is_gap(text: str, count: int, column: Column, sheet: Sheet) -> bool:
    options, abbreviated = sheet.options, text.lower() in numerals.ABBREVIATED_GAPS
    if not text or text in options.gaps or column.stored or not is_missing(text):
        return not text or text in options.gaps
    is_certain = text.lower() in numerals.MARKED_GAPS or (abbreviated and not column.words.any())
    if is_certain or options.missing is not None:
        return is_certain
    numeric = (each for each in sheet.columns if not (each.is_text or each.missing.all()))
    gaps = (cell.strip() for x in numeric for cell in itertools.compress(x.cells, x.missing))
    among_numbers, is_target, drops = text in gaps, column is sheet.target, options.drop_missing
    is_rare = count <= _MOST_GAPS * len(column.values) + 1
    if is_rare and (among_numbers or (abbreviated and drops and not is_target)):
        return True
    if (abbreviated or among_numbers or not column.words.any()) and (is_target or drops):
        raise InputError(
            f"{quoted(text)} fills {count:,} of the rows of {quoted(column.name)}. If it marks a "
            f"missing cell, add --missing {quoted(text)}. If it is a label, add --missing ''."
        )
    return False


def _meaning(label: str) -> str | float:
    """What 007 shares with 7, and True with TRUE and 1."""
    may_be_number = len(label) <= _FLOAT_DIGITS and not is_missing(label)
    value = number(label.replace(",", "."), ".") if may_be_number else None
    return {"true": 1.0, "false": 0.0}.get(folded(label), folded(label)) if value is None else value


def _respell(column: Column, spellings: dict[str, str]) -> None:
    """Afterwards its cells are the labels, and its values are NaN where there is none."""
    column.cells = [spellings.get(text, text) for text in _as_text(column)]
    column.values = np.array([0 if label else np.nan for label in column.cells], float)
    column.words, column.is_text = np.zeros(len(column.cells), bool), True
    column.doubt = column.doubt if column.stored else None
