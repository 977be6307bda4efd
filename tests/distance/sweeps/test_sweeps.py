import json

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._distance.sweeps import public as sweeps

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


def refusal(path, contents):
    path.write_bytes(contents)
    with pytest.raises(wl.InputError, match="The file is unchanged") as refused:
        wl.sweep(NET, X, **GRID, output=path)
    assert path.read_bytes() == contents
    return str(refused.value)


@pytest.mark.parametrize("ending", [b"\nmy notes", b"\nmy notes\n", b" my notes", b'\n{"note": '])
def test_text_added_at_the_end_is_refused_and_kept(finished, tmp_path, ending):
    assert "is not the record" in refusal(tmp_path / "runs.jsonl", finished[1][:-1] + ending)


@pytest.mark.parametrize("ending", [b" ", b"\0" * 9, b'{"sche\0\0'])
def test_blanks_and_the_zeros_of_a_power_cut_are_dropped(finished, tmp_path, ending):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(finished[1] + ending)
    assert wl.sweep(NET, X, **GRID, output=path) == finished[0]
    assert path.read_bytes() == finished[1]


@pytest.mark.parametrize("value", [None, "0.1", float("nan"), float("inf"), True, []])
@pytest.mark.parametrize(
    "field", ["p", "distance.value", "distance.lower", "bound.value", "empirical_distance.value"]
)
def test_a_record_with_a_damaged_number_is_refused(finished, tmp_path, field, value):
    record = json.loads(finished[1].splitlines()[0])
    part, _, name = field.rpartition(".")
    (record[part] if part else record)[name] = value
    message = refusal(tmp_path / "runs.jsonl", finished[1] + json.dumps(record).encode())
    assert f"record 5 is damaged ({field} is " in message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"seed": 3', b'"seed": "3"', "the seed in record 1"),
        (b'"width": 8', b'"width": 8.5', "width is 8.5"),
        (b'"value": ', b'"value": -', "below 0"),
        (b'"terms": [', b'"terms": [null, ', "an entry of bound.terms is null"),
        (b'"row_range": [', b'"row_range": [1, ', "distance.row_range"),
        (b'"lower"', b'"lowest"', "with no lower"),
    ],
)
def test_other_damage_is_named(finished, tmp_path, old, new, message):
    assert message in refusal(tmp_path / "runs.jsonl", finished[1].replace(old, new, 1))


def test_a_null_upper_end_is_infinite(finished, tmp_path):
    record, path = json.loads(finished[1].splitlines()[0]), tmp_path / "runs.jsonl"
    record["distance"]["upper"] = record["bound"] = None
    path.write_text(json.dumps(record))
    (point,) = wl.sweep(NET, X, **GRID | {"widths": [8], "depths": [1]}, output=path).points
    assert (point.distance.upper, point.bound) == (np.inf, None)


def test_a_second_sweep_on_one_file_is_refused(finished, tmp_path, monkeypatch):
    path, compute = tmp_path / "runs.jsonl", sweeps._compute

    def start_another(*given):
        with pytest.raises(wl.InputError, match="Another run is writing"):
            wl.sweep(NET, X, **GRID, output=path, rng=4)
        return compute(*given)

    monkeypatch.setattr(sweeps, "_compute", start_another)
    wl.sweep(NET, X, **GRID, output=path, rng=3)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (finished[1], [path])


@pytest.mark.parametrize(("rows", "widths", "draws"), [(500, [8], 10**6), (2, [8, 10**12], 100)])
def test_samples_that_are_out_of_reach_are_refused_before_any_work(
    computed, tmp_path, rng, rows, widths, draws
):
    with pytest.raises(wl.ResourceError, match="fewer draws"):
        wl.sweep(NET, rng.normal(size=(rows, 2)), widths=widths, draws=draws, output=tmp_path / "a")
    assert not computed
