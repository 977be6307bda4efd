import dataclasses

import numpy as np
import pytest
from legends import assert_legends_cover_nothing
from matplotlib.figure import Figure
from scipy import stats

import widelimit as wl
from widelimit import plots

NET, X = wl.MLP([16, 16], bias_variance=0.1), np.array([[2.0], [-1.0], [0.5]])


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    if figure.axes[0].get_legend():
        assert_legends_cover_nothing(figure)
    else:
        figure.draw_without_rendering()


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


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


@pytest.mark.parametrize(("against", "grid"), [("width", "widths"), ("depth", "depths")])
def test_three_activations_share_a_plot(ax, against, grid):
    for name, color in (("relu", None), ("abs", None), ("identity", "red")):
        net = wl.MLP([1], activation=name)
        result = wl.sweep(net, X[:1], **{"widths": [8], grid: [2, 4]})
        plots.convergence(result, ax, label=name, color=color, relative=True, against=against)
    distance, bound = (line.get_xydata().T for line in ax.lines[-2:])
    assert distance.tolist() == [[2, 4], [point.distance.relative for point in result.points]]
    assert bound[1] == pytest.approx([point.bound.relative for point in result.points])
    assert len({line.get_color() for line in ax.lines}) == 3 and ax.lines[-1].get_color() == "red"
    names = [each.split(";")[0] for each in legend_of(ax)]
    assert names == ["relu", "abs", "identity", "proven bound"]
    assert ax.get_ylabel().startswith("Relative") and ("width" in ax.get_xlabel()) == (
        grid == "widths"
    )


def test_a_stack_without_activations_is_compared_with_its_limit(ax):
    for net in (wl.MLP([4]), wl.layers.Sequential(wl.layers.Dense(4), wl.layers.Dense(1))):
        result = wl.sweep(net, X[:1], widths=[4], effort=0.002, rng=0)
        assert "to the limit" in plots.convergence(result, ax).get_ylabel()


def test_an_estimates_slope_is_not_shown_as_the_true_one(ax):
    result = wl.sweep(NET, X[:2], widths=[8, 64], effort=0.002, rng=0)
    result = dataclasses.replace(result, settings=result.settings | {"of": "differences"})
    name, bracket = legend_of(plots.convergence(result, ax, bounds=False))
    assert name == f"first-order estimate; {result.curves[0].slope.brief()}"
    assert bracket.startswith("bracket") and "of a difference" in ax.get_ylabel()


@pytest.mark.parametrize(("size", "fixed"), [((6, 4), False), ((3, 4), False), ((6, 4), True)])
def test_a_crowded_legend_covers_nothing(ax, size, fixed):
    ax.figure.set_size_inches(size)
    result = wl.sweep(wl.MLP([1]), X[:1], widths=[2, 4], depths=[1, 2], p=[1, 2], draws=20, rng=0)
    if fixed:
        ax.set_ylim(0.2, 1)
    assert len(legend_of(plots.convergence(result, ax))) == 7
    assert (ax.get_ylim() == (0.2, 1)) == fixed


def test_the_phase_diagram_draws_the_edge_of_chaos(ax):
    plots.phase_diagram(wl.MLP([1], activation="tanh", weight_variance=1.5, bias_variance=0.2), ax)
    weights, biases = ax.collections[1].get_paths()[0].vertices.T
    order = np.argsort(biases)
    assert np.interp(0.05, biases[order], weights[order]) == pytest.approx(1.76, abs=0.005)
    assert labelled(ax)["this network"].tolist() == [[1.5], [0.2]]
    assert legend_of(ax) == ["edge of chaos", "this network"]


def test_the_phase_diagram_hatches_unbounded_growth(ax):
    plots.phase_diagram("relu", ax, weight_variances=(1, 3))
    weights = ax.collections[-1].get_paths()[0].vertices[:, 0]
    assert (weights.min(), weights.max()) == pytest.approx((2, 3), abs=0.02)
    with pytest.raises(wl.InputError, match="two ends"):
        plots.phase_diagram("relu", ax, bias_variances=(1, 0))


def test_the_legend_of_a_single_pair_is_above_it(ax):
    plots.pairs(wl.sample(NET, X[:2], 2000, rng=0), wl.nngp(NET, X[:2]), ax)
    assert ax.get_legend().get_window_extent().y0 > ax.bbox.y0 + 0.92 * ax.bbox.height


def test_kernel_heat_map(ax):
    labelled(plots.kernel_heat_map(wl.kernels(NET, X), ax))
    assert (ax.images[0].get_array() == wl.nngp(NET, X)).all()


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("scale", [1, -250])
def test_a_nearly_constant_kernel_looks_constant(ax, rows, scale):
    kernel = scale * (1 - 2e-5 * np.random.default_rng(0).random((rows, rows)))
    (image,) = plots.kernel_heat_map(kernel, ax).images
    assert np.ptp(image.to_rgba(kernel), axis=(0, 1)).max() < 0.01
    ax.figure.draw_without_rendering()
    bar = image.colorbar.ax.yaxis
    assert not bar.get_offset_text().get_text()
    assert all(len(label.get_text()) <= 5 for label in bar.get_ticklabels())


def test_a_varied_kernel_takes_the_whole_colour_scale(ax):
    assert plots.kernel_heat_map([[1, 0.5], [0.5, 1]], ax).images[0].get_clim() == (0.5, 1)


def test_initialization(ax):
    result = wl.check_initialization(wl.MLP([8] * 4, activation="tanh", weight_variance=100), X)
    lines = labelled(plots.initialization(result, ax))
    assert lines["activations"].tolist() == [[1, 2, 3, 4, 5], [each.rms for each in result.layers]]
    assert lines["their spread between inputs"][1].tolist() == [e.signal for e in result.layers]
    assert lines["gradient"][1].tolist() == [each.gradient for each in result.layers]
    assert lines["mostly dead or saturated"][0].tolist() == [1, 2, 3, 4]
    assert "problem" in ax.get_title() and ax.get_yscale() == "log"
    with pytest.raises(wl.InputError, match="check_initialization"):
        plots.initialization(NET, ax)


def test_initialization_marks_overflow_and_draws_no_signal_of_one_row(ax):
    result = wl.check_initialization(wl.MLP([8] * 5, weight_variance=1e100), X[:1])
    lines = labelled(plots.initialization(result, ax))
    assert lines["overflow or NaN"][0].tolist() == [1, 2, 4, 5, 6]
    assert "their spread between inputs" not in lines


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
    result = wl.sweep(wl.MLP([1]), X[:1], widths=[2])
    for option in ("color", "against"):
        with pytest.raises(wl.InputError, match=option):
            plots.convergence(result, ax, **{option: "neither"})
    with pytest.raises(wl.InputError, match="several training times"):
        plots.posterior_band(wl.gradient_flow(NET, X, [1, 0, 2]).predict(X, time=[1, 2, 3]), X, ax)
    with pytest.raises(wl.InputError, match="inputs' kernel"):
        plots.pairs(np.zeros((5, 3, 1)), np.eye(2), ax)


def test_a_users_own_layout_is_left_alone():
    figure = Figure(figsize=(9, 6))
    grid = figure.subplots(2, 2)
    figure.tight_layout()
    places = [each.get_position().bounds for each in grid.flat]
    draws = wl.sample(NET, X, 500, rng=0)
    for each in grid.flat:
        plots.output_density(draws, wl.nngp(NET, X), each)
    assert_legends_cover_nothing(figure)
    assert [each.get_position().bounds for each in grid.flat] == places


def test_transport_map(ax):
    found = wl.transport_map(NET, X[:1])
    lines = labelled(plots.transport_map(found, ax))
    (z, image), (_, slope) = lines["T(z)"], lines["T′(z)"]
    assert image * found.deviation == pytest.approx(found(z * found.deviation))
    assert slope[1:-1] == pytest.approx(np.gradient(image, z)[1:-1], rel=1e-4)
    assert legend_of(ax)[-1].endswith(
        f"{found.quantile(0.999) / found.deviation:.2f}, against 3.09"
    )
    with pytest.raises(wl.InputError, match="transport_map"):
        plots.transport_map(NET)
