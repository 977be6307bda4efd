import json

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._studies import sweeps

NET, X = wl.MLP([8]), [[1, 1, 1], [1, -1, 0.5]]
GRID = {"widths": [8, 16], "depths": [1, 2], "effort": 0.005, "draws": 20}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "runs.jsonl"
    return wl.sweep(NET, X, **GRID, output=path, rng=3), path.read_bytes()


@pytest.fixture
def computed(monkeypatch):
    places, compute = [], sweeps._compute
    monkeypatch.setattr(
        sweeps, "_compute", lambda *given: places.append(given[-1]) or compute(*given)
    )
    return places


def test_points_and_slopes():
    widths = [16, 64, 256, 1024]
    found = wl.sweep(NET, X[:1], widths=widths[::-1], depths=[1, 3], p=[1, 4])
    assert [(curve.depth, curve.p) for curve in found.curves] == [(1, 1), (1, 4), (3, 1), (3, 4)]
    values = [wl.distance(wl.MLP([width] * 3), X[:1], p=4).value for width in widths]
    assert [point.distance.value for point in found.curves[-1].points] == values
    line, slope = stats.linregress(np.log(widths), np.log(values)), found.curves[-1].slope
    assert (slope.value, slope.standard_error) == pytest.approx((line.slope, line.stderr))


@pytest.mark.parametrize(
    ("lines", "extra", "missing"),
    [(0, 4, 4), (0, 90, 4), (2, 0, 2), (2, 40, 2), (2, -1, 2), (4, 0, 0)],
)
def test_a_rerun_does_only_what_is_missing(finished, computed, tmp_path, lines, extra, missing):
    result, contents = finished
    path = tmp_path / "runs.jsonl"
    path.write_bytes(contents[: len(b"".join(contents.splitlines(True)[:lines])) + extra])
    assert wl.sweep(NET, X, **GRID, output=path, rng=3, workers=1) == result
    assert len(computed) == missing
    assert path.read_bytes() == contents


def test_a_grid_can_grow_and_the_seed_comes_from_the_file(finished, computed, tmp_path):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(finished[1])
    grown = wl.sweep(NET, X, **GRID | {"widths": [4, 8], "depths": [1]}, output=path)
    assert computed == [(4, 1, 2)]
    assert (
        grown.points[0]
        == wl.sweep(NET, X, **GRID | {"widths": [4], "depths": [1]}, rng=3).points[0]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rng": 4}, "seed 3, not 4"),
        ({"x": [[1, 1, 1], [1, -1, 0.6]]}, "other inputs"),
        ({"net": wl.MLP([8], activation="abs")}, "activation relu, not abs"),
        ({"effort": 1}, "effort"),
    ],
)
def test_other_settings_are_refused_and_the_file_is_untouched(finished, tmp_path, change, message):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(finished[1][:-30])
    with pytest.raises(wl.InputError, match=message):
        wl.sweep(**{"net": NET, "x": X, "output": path, "rng": 3} | GRID | change)
    assert path.read_bytes() == finished[1][:-30]


def test_custom_functions_with_one_name_are_told_apart(tmp_path):
    def run(f):
        net = wl.MLP([8], activation=wl.custom_activation(f))
        wl.sweep(net, X[:1], widths=[64], output=tmp_path / "runs.jsonl")

    run(lambda z: np.tanh(z))
    with pytest.raises(wl.InputError, match="made with activation"):
        run(lambda z: np.tanh(2 * z))


@pytest.mark.parametrize(
    "contents", [b"my notes", b"a,b\n1,2\n", b'{"schema": 2}\n', b'{"schema": 1}', b"\xff\xfe"]
)
def test_foreign_files_are_refused(tmp_path, contents):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(contents)
    with pytest.raises(wl.InputError, match="The file is unchanged"):
        wl.sweep(NET, X, **GRID, output=path)
    assert path.read_bytes() == contents


def test_each_line_stands_alone(finished):
    for line, point in zip(finished[1].splitlines(), finished[0].points, strict=True):
        assert json.loads(line) == {"schema": 1, "settings": finished[0].settings} | point.to_dict()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"widths": range(1, 10**12)}, "999,999,999,999 values"),
        ({"widths": range(1, 201), "depths": range(1, 101)}, "20,000 points"),
        ({"widths": []}, "widths is empty"),
        ({"widths": [8], "depths": [0]}, "depths must be"),
    ],
)
def test_bad_grids_are_refused(grid, message):
    with pytest.raises(wl.InputError, match=message):
        wl.sweep(NET, X, **grid)
