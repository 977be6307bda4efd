import json
from pathlib import Path

import numpy as np
import pytest
from legends import assert_legends_cover_nothing

from widelimit._cli import reproduce
from widelimit._studies.reproductions import FIGURES, paper


@pytest.fixture(autouse=True)
def figures(monkeypatch):
    """Those that the test draws. Their legends are checked after it."""
    drawn = []
    for name, make in FIGURES.items():

        def kept(run, make=make):
            figure, numbers = make(run)
            drawn.append(figure)
            return figure, numbers

        monkeypatch.setitem(FIGURES, name, kept)
    yield drawn
    for figure in drawn:
        assert_legends_cover_nothing(figure)


def numbers(run, name, *flags):
    run("reproduce", name, "--output", "figures", *flags)
    assert Path(f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    found = json.loads(Path(f"figures/{name}.json").read_text(), parse_constant=pytest.fail)
    assert found["schema"] == 1
    return found


def test_the_help_lists_every_figure():
    assert reproduce._NAMES.split(", ") == list(FIGURES)


@pytest.mark.slow
def test_figure_4_has_a_true_slope_of_minus_one_and_a_flatter_sampled_one(run):
    panels = numbers(run, "figure4")["panels"]
    assert [panel["curve"]["p"] for panel in panels] == [1, 2, 4, 8]
    for panel, slope in zip(panels, [-0.999, -0.997, -0.992, -0.984], strict=True):
        assert panel["draws"] == 100_000
        assert panel["slopes"]["true_from_1024"]["value"] == pytest.approx(slope, abs=1e-3)
        assert -0.85 < panel["slopes"]["two_sample_up_to_1024"]["value"] < -0.3


@pytest.mark.parametrize(("name", "count"), [("figure2", 4), ("figure3", 6)])
@pytest.mark.slow
def test_figures_2_and_3_keep_the_distance_under_the_bound(run, name, count, monkeypatch, figures):
    monkeypatch.setattr(paper, "WIDTHS", (2, 64, 1024, 2048))
    monkeypatch.setattr(paper, "_BRACKET_EFFORT", 0.002)
    panels = numbers(run, name, "--draws", 50)["panels"]
    assert len(panels) == count
    for panel, ax in zip(panels, figures[0].axes, strict=True):
        is_exact = len(panel["inputs"]) == 1
        assert panel["slopes"]["true_from_1024"]["fitted_to"] == (
            "exact" if is_exact else "estimate"
        )
        assert ("exact" if is_exact else "from the brackets") in ax.get_title()
        assert panel["draws"] == (100_000 if len(panel["inputs"]) == 1 else 50)
        for point in panel["curve"]["points"]:
            assert 0 < point["distance"]["lower"] < point["bound"]["value"]


def test_depth_shrinks_or_grows_the_distance_with_the_variance(run, monkeypatch):
    monkeypatch.setattr(paper, "DEPTHS", (2, 8))
    below, at, above, *_ = numbers(run, "depth")["panels"]
    assert at["weight_variance"] == 2
    growth = [panel["distance"][1] / panel["distance"][0] for panel in (below, at, above)]
    # For ReLU the variance only rescales the output, by its root at each of the six new layers.
    assert growth == pytest.approx([growth[1] * 0.5**3, growth[1], growth[1] * 1.5**3], rel=1e-6)


@pytest.mark.slow
def test_the_lectures_samples_agree_with_its_kernels(run):
    neuron = numbers(run, "linear-neuron")
    np.testing.assert_allclose(
        neuron["kernel"], np.inner(neuron["inputs"], neuron["inputs"]), atol=1e-14
    )
    assert (
        abs(np.subtract(neuron["sampled"], neuron["kernel"]))
        < 5 * np.array(neuron["standard_error"])
    ).all()
    for curve in numbers(run, "arccosine")["curves"]:
        difference = np.subtract(curve["sampled"], curve["kernel"][::20])
        assert (abs(difference) <= 5 * np.array(curve["standard_error"])).all()
    pairs = numbers(run, "pairs")
    white = np.linalg.solve(np.linalg.cholesky(pairs["kernel"]), np.transpose(pairs["outputs"]))
    assert abs(np.cov(white) - np.eye(4)).max() < 5 * np.sqrt(2 / white.shape[1])
    assert [panel["width"] for panel in numbers(run, "functions")["panels"]] == [3, 1000, None]


def test_the_quantiles_excess_falls_as_one_over_the_width(run):
    found, z = numbers(run, "transport"), 3.090232
    for curve in found["curves"]:
        kurtosis = 15 * curve["depth"] / found["widths"][-1]
        assert curve["excess"][-1] == pytest.approx(kurtosis * (z * z - 3) / 24, rel=1e-2)
        assert curve["slope"]["value"] == pytest.approx(-1, abs=0.02)


@pytest.mark.slow
def test_the_stable_rate_is_slower_once_a_neurons_variance_is_infinite(run):
    for curve in numbers(run, "stable")["curves"]:
        growth, slope = curve["growth"], curve["slope"]["value"]
        if growth == 0.5:  # The rate is log(n)/n, and 8192 is the middle of the fitted widths.
            assert slope == pytest.approx(-1 + 1 / np.log(8192), abs=0.01)
        else:
            assert slope == pytest.approx(1 - 1 / max(growth, 0.5), abs=0.01)
