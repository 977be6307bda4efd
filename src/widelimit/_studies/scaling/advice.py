"""Finds the changes that make a recipe muP, and measures again to confirm them.

Level shares are not enough, since with a standard readout they give the kernel regime. So the sizes
at the start are put right first, and only then the rates.
"""

import dataclasses
from collections.abc import Callable

from widelimit._studies.scaling.exponents import THRESHOLD, Diagnosis
from widelimit._studies.scaling.recipe import Multiplier, Recipe
from widelimit._studies.scaling.records import Settings

_MOST_ROUNDS = 4  # Of changes to the rates. Layers of zeros take two, and noise may take more.
_READOUT_GAIN = -0.5  # Its power of the width under muP.
_CLEAR = 2  # Standard errors. A smaller exponent changes no rate, since it may be noise.
_EPS_SHARE = 0.1  # Of a gradient. A larger ε changes Adam's step.


def advise(
    found: Diagnosis, base: int, measure: Callable[[Recipe, bool], Diagnosis]
) -> Recipe | None:
    """None if no recipe passed. `measure` is rough unless it is told to be thorough."""
    recipe = Recipe(base=base)
    for improve in (_with_hidden_sizes, _with_readouts, *[_with_rates] * _MOST_ROUNDS):
        if (better := improve(recipe, found)) != recipe:
            recipe, found = better, measure(better, False)
        is_final = improve is _with_rates and _with_rates(recipe, found) == recipe
        if is_final and (found := measure(recipe, True)).is_mup:
            return recipe
    return None


def is_held_by_eps(found: Diagnosis) -> list[str]:
    run = found.widest
    named = (name for name in found.anatomy.names if name in run.settings and name in run.gradients)
    return [name for name in named if run.settings[name].eps > _EPS_SHARE * run.gradients[name]]


def _with_hidden_sizes(recipe: Recipe, found: Diagnosis) -> Recipe:
    """Each matrix keeps the size of its input, and nothing but its rate holds it back."""
    # A gain can be made up for by a factor that was not seen, so the activations must agree.
    wrong = {each.trend for each in found.activations.values()} - {"level", "unsure"}
    initial = {
        name: -gain.rounded
        for (name, is_lookup), gain in found.gains.items()
        if gain.trend in wrong
        and gain.rounded
        and (is_lookup or name not in found.anatomy.readouts)
    }
    lowers_eps = bool(is_held_by_eps(found))
    return dataclasses.replace(
        recipe, initial=initial, thawed=found.anatomy.frozen, lowers_eps=lowers_eps
    )


def _with_readouts(recipe: Recipe, found: Diagnosis) -> Recipe:
    initial, multipliers = dict(recipe.initial), []
    for name in found.anatomy.readouts:
        power = _READOUT_GAIN - found.gains[name, False].rounded
        if not power or not found.widest.gains[name, False]:
            continue
        if (name, True) not in found.gains and power < 0:
            initial[name] = power
        else:  # It is tied to an embedding, or is shrunk by a factor that also acts on its steps.
            place = found.widest.places[name]
            multipliers.append(Multiplier(*place, power, "The readout's multiplier."))
    return dataclasses.replace(recipe, initial=initial, multipliers=tuple(multipliers))


def _with_rates(recipe: Recipe, found: Diagnosis) -> Recipe:
    """Each share's exponent is taken off its rate, and attention is divided by its head's size."""
    rates = dict(recipe.rates)
    for name, share in found.shares.items():
        share = share.plus(found.allowance(name)[0])
        is_off = found.trends[name] != "level" or found.is_trivial or found.regime == "unstable"
        if is_off and abs(share.value) > max(THRESHOLD, _CLEAR * share.error):
            rates[name] = rates.get(name, 0) - share.rounded
    rates = {name: power for name, power in rates.items() if power}
    keeps_decay = any(found.widest.settings.get(name, Settings()).decay for name in rates)
    multipliers = recipe.multipliers + tuple(
        Multiplier(
            *place, -found.reaches[layer].rounded, "Attention divides by the size of a head."
        )
        for layer in found.sharp_attention
        if (place := found.anatomy.queries.get(layer))
    )
    return dataclasses.replace(
        recipe, rates=rates, multipliers=multipliers, keeps_decay=keeps_decay
    )
