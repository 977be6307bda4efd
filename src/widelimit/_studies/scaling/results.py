"""What `check_scaling` returns, and how it prints."""

import dataclasses
import functools
import html
import math
import statistics
import textwrap
from collections.abc import Iterator
from typing import Any

from widelimit._finite.health.results import wrapped
from widelimit._studies.scaling.advice import is_held_by_eps
from widelimit._studies.scaling.exponents import THRESHOLD, Diagnosis, Regime
from widelimit._studies.scaling.recipe import Recipe, Training, grouped, guard_rates, optimizers_in
from widelimit._support import checks
from widelimit._support.errors import NotCoveredError
from widelimit._support.phrases import counted
from widelimit._support.results import Result
from widelimit._torch.running.calls import Module

_MOST_ROWS = 16  # With the verdict and the advice, a table of so many fits one screen.
_MOST_NAMED = 4
_REGIMES = {
    "feature-learning": "the features move by as much at every width",
    "kernel": "the features move less and less as the model widens",
    "unstable": "some of it grows with the width, so a learning rate will not carry over",
    "trivial": "every step does less and less as the model widens",
    "undecided": "these widths do not show what happens as the model widens",
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ScalingCheck(Result):
    """How a training changes with the width. Made by `check_scaling`.

    Attributes
    ----------
    regime
        "feature-learning", "kernel", "unstable", "trivial" or "undecided".
    passed
        Whether the regime is decided, and nothing grows or stalls.
    growing, stalled, undecided
        Names of parameters, as in ``named_parameters()``.
    exponents, errors
        By name, the power of the width in each parameter's share of the progress, and its standard
        error. One that never moves has minus infinity. Those with no true gradient are left out.
    ntk_applies
        Whether the NTK describes this training. None if the regime is undecided.
    problems, notes
        Sentences on what is wrong, and on what a few steps cannot show.
    advice
        Lines of Python that make the recipe muP, which passed when they were tried. They act on
        ``module`` and ``optimizer``, at ``width``. None if it is muP already, or if none passed.
    widths, shares
        The widths that were fitted, and by name each parameter's mean share at them.
    """

    regime: Regime
    passed: bool
    growing: tuple[str, ...]
    stalled: tuple[str, ...]
    undecided: tuple[str, ...]
    exponents: dict[str, float]
    errors: dict[str, float]
    ntk_applies: bool | None
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    advice: str | None
    widths: tuple[int, ...]
    shares: dict[str, tuple[float, ...]]
    _sizes: dict[str, int]
    _verdict: str
    _training: Training
    _recipe: Recipe | None

    def corrected(self, width: int) -> tuple[Module, Any]:
        """A new module of this width and its optimiser: your own, with the advice applied.

        Each parameter has a group with its own rate. A schedule must multiply these, and not set
        them all to one value.
        """
        width = checks.integer(width, "width")
        if not self._recipe:
            raise NotCoveredError(
                "No correction passed when it was tried, so there is none to apply. Mend what "
                "`problems` names, and check again."
            )
        module = self._recipe.module(self._training.model, width)
        made = self._recipe.optimizer(self._training, module, width)
        for each in optimizers_in(made):
            guard_rates(each)
        return module, made

    def _state(self, name: str) -> str:
        states = {"grows": self.growing, "stalls": self.stalled, "undecided": self.undecided}
        return next((word for word, names in states.items() if name in names), "")

    def _groups(self) -> dict[str, list[str]]:
        """The same parameter of repeated blocks, where they behave alike. Faults come first."""
        names = sorted(self.exponents, key=lambda name: not self._state(name))
        return grouped({name: (self._state(name), self._sizes[name]) for name in names}, names)

    def _table(self) -> list[tuple[str, str, str]]:
        rows, groups = [("Parameter", "Exponent", "")], self._groups()
        for label, names in list(groups.items())[:_MOST_ROWS]:
            exponent = statistics.fmean(self.exponents[name] for name in names)
            error = max(self.errors[name] for name in names)
            label = label if len(names) == 1 else f"{label} ({len(names)})"
            text = f"{exponent:+z.2f} ± {error:.2f}" if math.isfinite(exponent) else "never moves"
            rows.append((label, text, self._state(names[0])))
        if len(groups) > _MOST_ROWS:
            rows.append((f"{len(groups) - _MOST_ROWS} more, in .exponents", "", ""))
        return rows

    def _offer(self) -> str:
        if self.advice:
            return "These lines make it muP, and passed when tried. .corrected(width) applies them:"
        return "" if self._recipe else "No correction towards muP passed when it was tried."

    def __repr__(self) -> str:
        rows = self._table()
        size = max(len(row[0]) for row in rows)
        lines = [textwrap.fill(self._verdict, 100)]
        lines += [wrapped(each, "- ") for each in self.problems]
        lines += [f"  {name:{size}}  {value:>12}  {state}".rstrip() for name, value, state in rows]
        lines += [textwrap.fill(" ".join(self.notes), 100), self._offer()]
        return "\n".join(filter(None, [*lines, textwrap.indent(self.advice or "", "    ")]))

    def _repr_html_(self) -> str:
        from widelimit import plots  # Matplotlib is slow to import.
        from widelimit.plots._style import encoded

        png = encoded(functools.partial(plots.scaling, self))
        picture = f'<img width="540" alt="Shares against width" src="data:image/png;base64,{png}">'
        return f"<pre>{html.escape(repr(self))}</pre>{picture}"


def summarise(
    found: Diagnosis, training: Training, recipe: Recipe | None, steps: int, layers: list[str]
) -> ScalingCheck:
    anatomy, regime = found.anatomy, found.regime
    ntk_applies, on_ntk = _on_the_ntk(found)
    outcome = "passed" if found.passed else "not decided" if regime == "undecided" else "failed"
    return ScalingCheck(
        regime=regime,
        passed=found.passed,
        growing=found.growing,
        stalled=found.stalled,
        undecided=found.unsure,
        exponents={name: each.value for name, each in found.shares.items()},
        errors={name: math.hypot(each.error, each.wide) for name, each in found.shares.items()},
        ntk_applies=ntk_applies,
        problems=tuple(_problems(found)),
        notes=tuple(_notes(found, steps)),
        advice="\n".join(recipe.lines(list(anatomy.sizes), layers)) if recipe else None,
        widths=tuple(found.runs),
        shares={
            name: tuple(
                statistics.fmean(r.shares[name] for r in runs) for runs in found.runs.values()
            )
            for name in anatomy.names
        },
        _verdict=f"Scaling check: {outcome}. The regime is {regime}: {_REGIMES[regime]}. {on_ntk}",
        _sizes=dict(anatomy.sizes),
        _training=training,
        _recipe=Recipe(base=training.model.width) if found.is_mup else recipe,
    )


def _on_the_ntk(found: Diagnosis) -> tuple[bool | None, str]:
    if found.regime == "undecided":
        return None, "It is not known whether the NTK describes this training."
    if found.regime != "kernel":
        return False, "The NTK does not describe this training."
    if all(each.is_sgd for each in found.widest.settings.values()):
        return True, "The NTK describes this training, in a model that is wide enough."
    return (
        False,
        "The NTK does not describe this training, since it assumes plain gradient descent.",
    )


def _listed(found: Diagnosis, names: Any) -> str:
    shown = list(grouped(dict.fromkeys(names, True), list(found.anatomy.sizes)))
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more


def _problems(found: Diagnosis) -> Iterator[str]:
    if found.too_large:
        sources = _listed(found, found.too_large)
        yield f"Activations grow with the width before any step, from {sources}."
    if steep := found.steep:
        yield f"Steps do more and more as the model widens, in {_listed(found, steep)}."
        hidden = [found.updates[name] for name in steep if name not in found.anatomy.readouts]
        if not found.too_large and all(e.value < THRESHOLD for e in [found.features, *hidden]):
            yield (
                "Only the outputs grow, while the features stay bounded. Cross-entropy can survive "
                "that, and squared error cannot."
            )
    if found.sharp_attention and found.features.trend in ("level", "grows"):
        yield (
            "The heads of attention grow, and so will their scores. Divide these by the size of a "
            "head in place of its root, or add heads of a fixed size."
        )
    if still := [name for name in found.stalled if math.isinf(found.shares[name].value)]:
        yield (
            f"No step moves {_listed(found, still)}. Check requires_grad, and that the optimiser "
            "has them, with a rate above 0. If a warm-up starts at 0, return its scheduler too."
        )
    if slow := [name for name in found.stalled if name not in still]:
        yield f"Steps do less and less as the model widens, in {_listed(found, slow)}."
    if found.regime == "undecided":
        what = _listed(found, found.unsure) if found.unsure else "the features' movement"
        yield f"The exponent of {what} is too near to ±{THRESHOLD}, or too noisy, to call."


def _notes(found: Diagnosis, steps: int) -> Iterator[str]:
    widths, (narrow, *_, wide) = list(found.runs), (runs[0] for runs in found.runs.values())
    yield (
        "An exponent is the power of the width in a parameter's share of the progress, with its "
        f"standard error, over {counted(steps, 'step')} at widths {widths[0]:,} to {widths[-1]:,}."
    )
    if any(found.allowance(name)[0] for name in found.shares):
        yield "Queries and keys start with a falling share, as they should under this attention."
    level = (n for n, trend in found.trends.items() if trend == "level" and n not in found.stalled)
    falling = [n for n in level if found.shares[n].plus(found.allowance(n)[0]).trend == "vanishes"]
    if falling:
        yield f"A falling share is no fault in {_listed(found, falling)}, as the steps stay level."
    if left_out := [name for name in found.anatomy.sizes if name not in found.anatomy.names]:
        yield f"The loss does not depend on {_listed(found, left_out)}."
    adaptive = [n for n in found.shares if n in wide.settings and wide.settings[n].eps]
    if held := is_held_by_eps(found):
        yield f"Adam's ε is not small beside the gradients of {_listed(found, held)}."
    elif adaptive := [n for n in adaptive if narrow.gradients.get(n) and wide.gradients.get(n)]:
        first, last = (
            max(run.settings[n].eps / run.gradients[n] for n in adaptive) for run in (narrow, wide)
        )
        yield f"Adam's ε goes from {first:.1g} to {last:.1g} of the least gradient."
    if any(each.has_penalty for each in wide.settings.values()):
        yield (
            "This optimiser adds weight decay to the gradients, and will follow little else once "
            "they are small, as in a wide model. Decouple it, as AdamW does, and check again."
        )
    for name in sorted(narrow.settings.keys() & wide.settings.keys()):
        first, last = narrow.settings[name].decay, wide.settings[name].decay
        if not math.isclose(first, last, rel_tol=0.01):
            yield (
                f"Rate × weight decay goes from {first:.2g} to {last:.2g} in {name}, so a long "
                "training forgets at another pace in a wider model."
            )
            break
