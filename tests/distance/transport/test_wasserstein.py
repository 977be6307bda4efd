import itertools
import math
import os
import signal
import subprocess
import sys
import textwrap

import mpmath
import numpy as np
import pytest
import scipy.optimize
from cases import reference_cases
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit._distance.transport import exact


def close(value, rel=1e-10):
    return pytest.approx(value, rel=rel, abs=0)


def on_a_line(values):
    """The same distances in the plane, where sorting is not used."""
    return np.column_stack([values, np.zeros(len(values))])


def by_enumeration(x, y, p):
    costs = [[mpmath.norm(mpmath.matrix(a - b)) ** p for b in y] for a in x]
    orders = itertools.permutations(range(len(x)))
    least = min(sum(row[j] for row, j in zip(costs, order, strict=True)) for order in orders)
    return float((least / len(x)) ** (mpmath.mpf(1) / p))


@pytest.fixture(params=["assignment", "auction", "simplex"])
def solver(request, monkeypatch):
    if request.param != "assignment":
        monkeypatch.setattr(exact, "_MAX_ASSIGNMENT", 0)
    if request.param == "simplex":
        monkeypatch.setattr(exact, "auction_plan", lambda costs, tolerance: None)


@pytest.fixture
def no_room_for_a_matrix(monkeypatch):
    monkeypatch.setattr(exact, "_matrix_fits", lambda pairs: False)


@pytest.mark.parametrize("case", reference_cases("transport", "exact", "exact_1d"))
def test_reference_values(case, solver):
    weights = {name: case.get(name) for name in ("weights", "weights2")}
    for result in case["results"]:
        value = wl.wasserstein(case["points"], case["points2"], p=result["p"], **weights)
        assert value == close(result["distance"], case["rtol"])


@pytest.mark.parametrize("case", reference_cases("transport", "exact"))
def test_reference_values_without_a_matrix(case, no_room_for_a_matrix):
    weights = {name: case.get(name) for name in ("weights", "weights2")}
    for result in case["results"][:2]:
        value = wl.wasserstein(case["points"], case["points2"], p=result["p"], **weights)
        assert value == close(result["distance"], case["rtol"])


@pytest.mark.parametrize("case", reference_cases("edge_cases", "wasserstein"))
def test_edge_cases(case, solver):
    value = wl.wasserstein(np.array(case["points"]), np.array(case["points2"]))
    assert value == close(case["value"], case["rtol"])


@pytest.mark.parametrize("p", [1, 1.5, 2, 8, 100, 10**4, 10**9])
@pytest.mark.parametrize("outlier", [1, 1e8, 1e150])
def test_any_order_beside_a_shared_outlier(p, outlier, solver, rng):
    x, y = rng.normal(size=(2, 6, 3))
    x[0] = y[3] = outlier
    assert wl.wasserstein(x, y, p=p) == close(by_enumeration(x, y, p))


@pytest.mark.parametrize("p", [1, 2, 8, 60, 1000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("outlier", [0, 1e9])
def test_simplex_agrees_with_sorting(p, weighted, outlier, rng):
    x, y = rng.standard_t(3, size=150), rng.normal(size=70)
    x[0] += outlier
    options = {"p": p}
    if weighted:
        options |= {"weights": rng.dirichlet([1] * 150), "weights2": rng.dirichlet([1] * 70)}
    sorted_value = wl.wasserstein(x, y, **options)
    assert wl.wasserstein(on_a_line(x), on_a_line(y), **options) == close(sorted_value)


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e-9, 1e150, 1e300])
@pytest.mark.parametrize("dimension", [1, 3])
def test_scale(scale, dimension, solver, rng):
    x, y = rng.normal(size=(2, 20, dimension))
    assert wl.wasserstein(scale * x, scale * y, p=4) == close(scale * wl.wasserstein(x, y, p=4))


@pytest.mark.parametrize("p", [1, 2, 8, 300])
def test_mass_that_must_cross_between_far_clusters(p, rng):
    x, y = (rng.normal(size=count) + 1e9 * (np.arange(count) % 2) for count in (30, 7))
    assert wl.wasserstein(on_a_line(x), on_a_line(y), p=p) == close(wl.wasserstein(x, y, p=p))


def test_a_small_shift_far_from_the_origin(solver, rng):
    x = 2.0**30 + rng.integers(100, size=(50, 2))
    assert wl.wasserstein(x, rng.permutation(x) + np.array([3, 4]) / 2**20) == close(5 / 2**20)


@pytest.mark.parametrize("embed", [np.array, on_a_line])
def test_rounding_in_the_weights_does_not_travel(embed):
    x, y = embed([0, 0, 1e12]), embed([1, 1e12])
    value = wl.wasserstein(x, y, weights=[0.1, 0.2, 0.7], weights2=[0.3, 0.7])
    assert value == close(math.sqrt(0.3))
    thirds, ninths = embed([0, 1, 1e12]), embed([0, 0, 0, 2, 2, 2] + [1e12] * 3)
    assert wl.wasserstein(thirds, ninths, p=8) == close(3 ** (-1 / 8))


@pytest.mark.parametrize("side", [-1, 1])
def test_a_light_far_point_counts(side):
    x, y, weights = [0, 0, side * 1e15], [0, 0], [0.5, 0.5, 1e-20]
    assert wl.wasserstein(x, y, weights=weights) == close(1e5)


def test_weights_with_long_tails():
    grid = np.linspace(-12, 12, 60)
    a, b = (np.exp(-((grid - centre) ** 2) / 2) for centre in (0, 1))
    weights = {"weights": a / a.sum(), "weights2": b / b.sum()}
    value = wl.wasserstein(on_a_line(grid), on_a_line(grid), **weights)
    assert value == close(wl.wasserstein(grid, grid, **weights))


@pytest.mark.slow
def test_more_pivots_than_the_solver_allows_by_default(monkeypatch, rng):
    import ot

    monkeypatch.setattr(exact, "auction_plan", lambda costs, tolerance: None)
    x, y = rng.normal(size=(2, 2600, 20))
    costs, masses = ot.dist(x, y), ot.unif(2600)
    with pytest.warns(UserWarning, match="numItermax"):
        ot.emd2(masses, masses, costs)
    least = costs[scipy.optimize.linear_sum_assignment(costs)].mean()
    assert wl.wasserstein(x, y) == close(math.sqrt(least))


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("kind", ["plain", "ties", "shifted", "half at 0"])
def test_the_auction_alone_finds_the_best_assignment(kind, p, monkeypatch, rng):
    monkeypatch.setattr(exact, "_MAX_ASSIGNMENT", 0)
    monkeypatch.delattr(exact, "_simplex_distance")
    x, y = rng.normal(size=(2, 200, 2))
    x = {"plain": x, "ties": x.round(), "shifted": x + 30, "half at 0": x * (x[:, :1] > 0)}[kind]
    costs = np.linalg.norm(x[:, None] - y, axis=2) ** p
    least = costs[scipy.optimize.linear_sum_assignment(costs)].mean()
    assert wl.wasserstein(x, y, p=p) == close(least ** (1 / p))


def test_an_auction_that_ends_early_is_not_believed(monkeypatch, rng):
    x, y = rng.normal(size=(2, 200, 2))
    expected, solve = wl.wasserstein(x, y), exact.auction_plan
    monkeypatch.setattr(exact, "_MAX_ASSIGNMENT", 0)
    monkeypatch.setattr(exact, "auction_plan", lambda costs, tolerance: solve(costs, 10.0))
    assert wl.wasserstein(x, y) == close(expected)


def test_a_plan_that_is_not_optimal_is_refused(monkeypatch, rng):
    solve = exact._dense_plan
    monkeypatch.setattr(exact, "_dense_plan", lambda one, two, costs: solve(one, two, 1 - costs))
    with pytest.raises(wl.InputError, match="proven optimal"):
        wl.wasserstein(rng.normal(size=(9, 2)), rng.normal(size=(7, 2)))


def test_very_unequal_sizes(rng):
    x = rng.normal(size=(5000, 2))
    left = np.argsort(x[:, 0]).argsort() < 2500
    targets = np.where(left[:, None], [-1, 0], [1, 0])
    assert wl.wasserstein(x, [[1, 0], [-1, 0]]) == close(
        math.sqrt(((x - targets) ** 2).sum() / 5000)
    )
    assert wl.wasserstein([[0, 0]], x, p=1) == close(np.linalg.norm(x, axis=1).mean())


def test_array_types_and_weightless_points(rng):
    x, y = rng.integers(256, size=(12, 4)), rng.integers(256, size=(7, 4))
    value = wl.wasserstein(x.astype(float), y.astype(float))
    frozen = np.asfortranarray(y, dtype=np.float32)
    frozen.flags.writeable = False
    assert wl.wasserstein(x.astype(np.uint8), frozen[::-1]) == close(value)
    assert wl.wasserstein(x.reshape(12, 2, 2), y.reshape(7, 2, 2)) == close(value)
    padded = np.vstack([y, np.full(4, 1e300)])
    assert wl.wasserstein(x, padded, weights2=[1 / 7] * 7 + [0]) == close(value)


@st.composite
def three_clouds(draw):
    point = st.tuples(*[st.integers(-3, 3) | st.floats(-9, 9, width=16)] * draw(st.integers(1, 3)))
    return [np.array(draw(st.lists(point, min_size=1, max_size=7)), float) for _ in range(3)]


@given(three_clouds(), st.sampled_from([1, 1.5, 2, 8, 50]))
def test_metric_axioms(clouds, p):
    x, y, z = clouds
    value = wl.wasserstein(x, y, p=p)
    assert wl.wasserstein(x, np.vstack([x[::-1], x]), p=p) == 0
    assert wl.wasserstein(y, x, p=p) == close(value)
    assert value <= (wl.wasserstein(x, z, p=p) + wl.wasserstein(z, y, p=p)) * (1 + 1e-10)
    assert value >= np.linalg.norm(x.mean(axis=0) - y.mean(axis=0)) - 1e-12
    assert wl.wasserstein(x, y, p=p + 1) >= value * (1 - 1e-10)


@given(three_clouds(), st.integers(0, 99))
def test_rotation_and_order_do_not_matter(clouds, seed):
    x, y, _ = clouds
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(x.shape[1],) * 2)).Q
    moved = wl.wasserstein(rng.permutation(x) @ rotation, y @ rotation)
    assert moved == pytest.approx(wl.wasserstein(x, y), abs=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"p": 0.5}, "p must be at least 1"),
        ({"p": math.inf}, "p must be a finite"),
        ({"points": []}, "at least one point"),
        ({"points2": [0, math.nan]}, r"points2\[1\] is NaN"),
        ({"points2": [[0, 1]]}, "coordinates"),
        ({"weights": [1.5, -0.5]}, "weights must not be negative"),
        ({"weights2": [1]}, "weights2 must have one entry"),
        ({"weights": [1, 1]}, "sum to 1"),
        ({"points": [1.7e308], "points2": [-1.7e308]}, "too large for a float64"),
        ({"points": np.zeros((10**6, 2)), "points2": np.ones((10**6, 2))}, "sliced_wasserstein"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(wl.InputError, match=message):
        wl.wasserstein(**{"points": [0, 1], "points2": [2, 3]} | arguments)


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_arrives_while_the_solver_is_still_running():
    script = """
        import signal, threading, time
        import numpy as np, widelimit as wl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        solving = lambda: any(t.name == "widelimit-solver" for t in threading.enumerate())
        def announce():
            while not solving():
                time.sleep(0.01)
            print("solving", flush=True)
        threading.Thread(target=announce, daemon=True).start()
        try:
            wl.wasserstein(*np.random.default_rng(0).normal(size=(2, 4000, 2)))
        except KeyboardInterrupt:
            print(solving())
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    environment = os.environ | {"POT_BACKEND_DISABLE_PYTORCH": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
        assert child.stdout.readline() == "solving\n"
        child.send_signal(signal.SIGINT)
        assert child.stdout.read() == "True\n"
