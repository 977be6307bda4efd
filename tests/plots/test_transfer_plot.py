import functools

import loss_curves
import pytest
from legends import assert_legends_cover_nothing
from matplotlib.figure import Figure

import widelimit as wl
from widelimit import plots


def drawn(rates):
    train = functools.partial(loss_curves.train, shape="cliff")
    result = wl.learning_rate_transfer(train, widths=[64, 256], rates=rates, rng=0)
    ax = plots.learning_rates(result, Figure().subplots())
    assert_legends_cover_nothing(ax.figure)
    return result, ax


def marked(ax, label):
    return [list(line.get_xdata()) for line in ax.lines if line.get_label() == label]


def test_best_rates_and_diverged_runs_are_marked():
    result, ax = drawn((1e-4, 1))
    assert marked(ax, "best rate") == [[each.rate] for each in result.best]
    for width, crosses in zip((64, 256), marked(ax, "diverged"), strict=True):
        assert set(crosses) == {at.rate for at in result.runs if at.diverged and at.width == width}
        assert max(*marked(ax, f"width {width}")) <= loss_curves.best_rate(width) < min(crosses)
    assert "does not transfer" in ax.get_title() and ax.get_xlim()[1] > 1


def test_nothing_but_diverged_runs():
    _, ax = drawn((0.1, 1))
    assert ax.get_title().startswith("No result") and not marked(ax, "best rate")


def test_another_result_is_refused():
    with pytest.raises(wl.InputError, match="learning_rate_transfer"):
        plots.learning_rates({})
