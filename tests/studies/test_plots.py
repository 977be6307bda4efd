import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import widelimit as wl
from widelimit import plots

NET, X = wl.MLP([16, 16], bias_variance=0.1), np.array([[2.0], [-1.0], [0.5]])


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def labelled(ax):
    assert ax.get_xlabel() and ax.get_ylabel()
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_convergence(ax):
    result = wl.sweep(NET, X[:1], widths=[4, 16], draws=100, rng=0)
    true, bound, sampled, floor = labelled(plots.convergence(result, ax)).values()
    assert true.tolist() == [[4, 16], [point.distance.value for point in result.points]]
    last = result.points[-1]
    assert (bound[1, 1], sampled[1, 1]) == (last.bound.value, last.empirical_distance.value)
    assert floor[1, 1] == last.empirical_distance.noise_floor
    assert ax.get_xscale() == ax.get_yscale() == "log"


def test_kernel_heat_map(ax):
    labelled(plots.kernel_heat_map(wl.kernels(NET, X), ax))
    assert (ax.images[0].get_array() == wl.nngp(NET, X)).all()


def test_output_density(ax):
    kernel = wl.nngp(NET, X)
    z, density = labelled(plots.output_density(wl.sample(NET, X, 500, rng=0), kernel, ax, row=1))[
        "limit"
    ]
    np.testing.assert_allclose(density, stats.norm.pdf(z, scale=np.sqrt(kernel[1, 1])))
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1, abs=0.01)


def test_pairs_draws_the_limits_ellipses(ax):
    kernel = wl.nngp(NET, X)
    panels = plots.pairs(wl.sample(NET, X, 50, rng=0), kernel, ax).child_axes
    assert len(panels) == 3
    points = panels[-1].lines[-1].get_xydata()
    np.testing.assert_allclose(np.sum(points @ np.linalg.inv(kernel[1:, 1:]) * points, axis=1), 4)


def test_function_draws_are_sorted_by_input(ax):
    draws = wl.sample_limit(NET, X, 2, rng=0)
    first, _ = labelled(plots.function_draws(draws, X, ax)).values()
    assert first.tolist() == [[-1, 0.5, 2], draws[0, [1, 2, 0], 0].tolist()]


def test_layer_shares(ax):
    bound = wl.bound(NET, X)
    labelled(plots.layer_shares(bound, ax))
    assert [bar.get_height() * bound.value for bar in ax.patches] == pytest.approx(bound.terms)


def test_posterior_band(ax):
    grid = np.linspace(-2, 3, 9)[:, None]
    prediction = wl.posterior(NET, X, [1, 0, 2]).predict(grid)
    lines = labelled(plots.posterior_band(prediction, grid, ax, observed=(X, [1, 0, 2])))
    assert (lines["mean"][1] == prediction.mean).all()
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == (prediction.mean + 2 * np.sqrt(prediction.variance)).max()


def test_the_wrong_result_is_refused(ax):
    with pytest.raises(wl.InputError, match="result of sweep"):
        plots.convergence(wl.bound(NET, X), ax)
    with pytest.raises(wl.InputError, match="inputs' kernel"):
        plots.pairs(np.zeros((5, 3, 1)), np.eye(2), ax)
