import json
import re

import joblib
import numpy as np
import pytest
from cases import TESTS
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit import layers
from widelimit._studies.report import public as reporting
from widelimit._studies.report import questions, targets, verdict, wording
from widelimit._support.errors import import_extra


def test_a_report_on_some_of_the_rows_says_so(monkeypatch, rng):
    monkeypatch.setattr(reporting, "MAX_ROWS", 3)
    found = wl.report(wl.MLP([16]), rng.standard_normal((9, 2)), effort=0.01)
    assert (found.inputs.rows, found.inputs.rows_used) == (9, 3)
    assert "a random 3 of the 9 rows" in repr(found)
    assert "a random 3 used" in wording.setting(found)[1].text


def test_the_recorded_seed_repeats_a_report():
    net, x = wl.MLP([16]), [[1, 2], [2, -1]]
    first = wl.report(net, x, effort=0.01)
    assert wl.report(net, x, effort=0.01, rng=first.seed, workers=1).to_dict() == first.to_dict()


def test_the_limit_in_brief():
    limit = wl.report(
        wl.MLP([], outputs=4, weight_variance=2), [[3, 0], [0, 4], [0, 4], [0, 0]]
    ).limit
    assert limit.size == pytest.approx(2 * np.sqrt(41))
    assert limit.deviation_range == (0, 4)
    assert limit.correlation_range == (0, 1)
    assert (limit.rank, limit.leading_directions, limit.repeated_rows) == (2, 2, 1)


def test_a_convolutional_report_leaves_out_the_bound_and_says_why(rng):
    parts = layers.Conv(8, 2), layers.Nonlinearity("relu"), layers.GlobalAvgPool(), layers.Dense(1)
    found = wl.report(
        layers.Sequential(*parts), rng.standard_normal((2, 3, 3, 1)), effort=0.02, rng=0
    )
    assert found.distance.lower <= found.distance.upper
    assert found.bound is found.paper_bound is found.required_width.guaranteed is None
    assert "narrowest hidden layer needs" in verdict.verdict(found)
    assert "fully connected networks only" in found.notes[0]
    assert json.loads(json.dumps(found.to_dict()))["network"]["layers"][1]["activation"] == "relu"


@given(st.floats(1e-300, 1e300))
def test_printed_bounds_are_rounded_outwards(value):
    low, high = (float(show(value).replace(",", "")) for show in (wording.down, wording.up))
    assert 0.99 * value <= low <= value * (1 + 1e-13)
    assert value * (1 - 1e-13) <= high <= 1.01 * value


def test_a_missing_extra_names_the_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[dask\]"'):
        import_extra("a_module_that_is_absent", "dask")


@pytest.mark.parametrize("outputs", [10**6, 10**8])
@pytest.mark.slow
def test_many_outputs_get_fewer_draws(outputs):
    found = wl.report(wl.MLP([8], outputs=outputs), [[1, 0]])
    assert found.distance.value > 0
    assert found.empirical_distance is None
    assert "takes too long" in found.notes[0]


def test_the_advice_names_the_layer_that_helps_most():
    """The bound's largest share is in the first layer, which helps least."""
    net = wl.MLP([64] * 3, activation="tanh", weight_variance=2, bias_variance=0.1)
    found = wl.report(net, [[1, 1, 1]], effort=0.01, rng=0)
    for layer, effect in enumerate(found.layer_effects.doubled):
        hidden = [64 * (1 + (each == layer)) for each in range(3)]
        doubled = wl.MLP(hidden, activation="tanh", weight_variance=2, bias_variance=0.1)
        assert effect.relative == pytest.approx(wl.distance(doubled, [[1, 1, 1]]).relative)
    assert found.layer_effects.best == ("3",) and np.argmax(found.bound.terms) == 0
    assert "Widen layer 3 first" in repr(found)


def test_layers_that_a_sum_ties_are_doubled_together():
    relu = layers.Nonlinearity("relu")
    block = layers.Residual(relu, layers.Dense(3, weight_variance=9), relu, layers.Dense(48))
    net = layers.Sequential(layers.Dense(48), block, relu, layers.Dense(1))
    effects = wl.report(net, [[1, 0], [0, 1]], tolerance=0.2, effort=0.03, rng=0).layer_effects
    assert [each.layers for each in effects.doubled] == [("1", "2.4"), ("2.2",)]
    assert effects.best == ("2.2",)


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_sampling_stops_at_a_readable_range_that_still_holds(seeds):
    """Without biases, the difference from a blank row is one output, whose distance is exact."""
    net, x, missed = wl.MLP([32, 32]), [[1, 1, 1], [0, 0, 0]], 0
    for seed in range(seeds):
        answers = wl.report(net, x, tolerance=0.06, rng=seed).answers
        (low, high), method = answers["differences"].relative_range, answers["differences"].method
        missed += not low <= answers["outputs"].relative <= high
        assert high < 1.2 * low and re.search(r"in \d\d,\d{3} networks", method)
    assert missed <= seeds // 20
    assert answers == wl.report(net, x, tolerance=0.06, rng=seed, workers=1).answers


def test_other_laws_get_an_answer_and_no_time_goes_on_the_rest(monkeypatch, rng):
    for name in ("public.spectra_of", "study.joint_widths", "limit.two_samples"):
        monkeypatch.setattr(f"widelimit._studies.report.{name}", pytest.fail)
    net, x = wl.MLP([78], weights="uniform"), rng.normal(size=(150, 2))
    found = wl.report(net, x, effort=0.02, rng=0)
    assert list(found.answers) == ["outputs", "differences"]
    assert (
        found.answers["outputs"].relative
        == wl.marginal_distance(net, x, effort=0.02, rng=0).relative
    )
    assert found.bound is found.required_width is found.empirical_distance is None
    assert "described for Gaussian weights" in repr(found)


@pytest.mark.slow
def test_a_target_adds_the_distances_of_the_rows_that_it_names(rng):
    net, x = wl.MLP([48], weight_variance=2, bias_variance=0.1), rng.normal(size=(12, 3))
    y = 5 + 3 * np.sin(x[:, 0])
    found = wl.report(net, x, target=y, tolerance=0.1, effort=0.03, rng=0)
    train, tests, y = list(found.subset.trained), list(found.subset.tests), (y - y.mean()) / y.std()
    assert not {*train} & {*tests} and "After training on 8 rows it is about" in repr(found)
    fitted = wl.finite_posterior(net, x[train], y[train], noise_variance=0.1, effort=0.25, rng=1)
    rate = float(re.search(r"learning rate ([\d.]+),", found.answers["trained"].method)[1])
    trained = wl.trained_distance(
        net, x[train], y[train], x[tests], steps=100, learning_rate=rate, effort=0.03, rng=1
    )
    conditioned = fitted.distance(x[tests])
    for name, low, high in (
        ("posterior", conditioned.rms_lower, conditioned.rms_upper),
        ("trained", trained.lower, trained.upper),
    ):
        least, most = found.answers[name].relative_range
        assert 0 < max(low, least) <= min(high, most)
    json.dumps(found.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("target", "reason"), [([1, 1, 1, 1], "is constant"), (["a", "a", "a", "a"], "is constant")]
)
def test_a_target_that_says_nothing_gets_a_note(target, reason):
    found = wl.report(wl.MLP([8]), np.eye(4), target=target, effort=0.005, rng=0)
    assert found.subset is None and reason in found.notes[-1]
    with pytest.raises(wl.InputError, match="a value for each of the 4 rows"):
        wl.report(wl.MLP([8]), np.eye(4), target=target[1:])


@pytest.mark.slow
@pytest.mark.parametrize(("width", "rows"), [(2048, 90), (16, 32)])
def test_conditioning_uses_all_rows_where_the_first_order_holds(width, rows, rng, monkeypatch):
    monkeypatch.delitem(questions.QUESTIONS, "trained")
    net, x = wl.MLP([width], weight_variance=2, bias_variance=0.1), rng.normal(size=(100, 4))
    y = np.sin(x[:, 0])
    found = wl.report(net, x, target=y, effort=0.02, rng=0)
    used, tests, y = (
        list(found.subset.conditioned),
        list(found.subset.tests),
        (y - y.mean()) / y.std(),
    )
    assert len(used) == rows and f"After conditioning on {rows} rows  " in repr(found)
    assert ("on all 100 it can be much further" in repr(found)) == (rows < 90)
    fitted = wl.finite_posterior(net, x[used], y[used], noise_variance=0.1, effort=0.25, rng=1)
    own, (low, high) = fitted.distance(x[tests]), found.answers["posterior"].relative_range
    assert max(low, own.rms_lower) <= min(high, own.rms_upper)


@given(st.floats(1e-300, 1e300), st.floats(1, 1e9))
def test_a_percentage_has_a_meaning_at_any_size(low, factor):
    for text in (wording.percent(low), wording.percent_range(low, low * factor)):
        numbers = [float(each) for each in re.findall(r"(\S+)%", text)]
        assert all(0.001 <= each <= 100 for each in numbers) and not re.search(r"\de", text)


def test_a_search_for_a_width_that_fails_leaves_the_rest_of_the_report(monkeypatch):
    def fail(*_):
        raise wl.FloatRangeError("It is lost in rounding.")

    monkeypatch.setattr(questions, "marginal_width", fail)
    found = wl.report(wl.MLP([16]), [[1, 2]], effort=0.005, rng=0)
    assert found.answers["outputs"].relative > 0 and "lost in rounding" in repr(found)


def test_each_column_of_a_target_gets_its_own_scale(rng):
    x = rng.normal(size=(20, 2))
    y, _ = targets.standard_targets(x * [1000, 1] + 5, 2)
    assert y == pytest.approx((x - x.mean(axis=0)) / x.std(axis=0))


def test_a_report_shows_itself_and_writes_its_page_even_from_version_1(tmp_path):
    (path,) = (TESTS / "formats" / "pickles-1").glob("report.*")
    stored = joblib.load(path)
    stored.write_html(tmp_path / "page.html")
    for text in (stored._repr_html_(), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert verdict.percent(stored.distance.relative) in text and "data:image/png" in text
    assert "<html" not in stored._repr_html_()


def test_a_stored_report_on_a_gaussian_twin_says_so(tmp_path):
    stored = joblib.load(TESTS / "formats" / "pickles-2" / "report-gaussian-twin.pickle")
    stored.write_html(tmp_path / "page.html")
    for text in (repr(stored), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert "All 4 rows together, if the weights were Gaussian" in text


def test_a_converted_default_module_is_not_said_to_be_near_its_limit(tmp_path):
    torch = pytest.importorskip("torch")

    def make(width):
        return torch.nn.Sequential(
            torch.nn.Linear(2, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
        )

    torch.manual_seed(0)
    model = wl.from_torch(make(32), quiet=True)
    found = wl.report(model, np.eye(2), tolerance=0.5, effort=0.003, rng=0)
    found.write_html(tmp_path / "page.html")
    for text in (repr(found), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert "Distance from a Gaussian" in text and "limit can be much farther" in text
        assert not re.search("from (the|its) (Gaussian )?limit", text)


def test_the_manuals_new_question_reaches_the_table_and_the_page(monkeypatch):
    manual = (TESTS.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    monkeypatch.setitem(questions.QUESTIONS, "first", None)  # So that it is removed afterwards.
    exec(re.search(r"def _first_row.*?(?=```)", manual, re.DOTALL)[0], dict(vars(questions)))
    net, x = wl.MLP([16]), [[1.0, 2.0]]
    found = wl.report(net, x, effort=0.005, rng=0)
    assert found.to_dict()["answers"]["first"]["width"] == wl.required_width(net, x, 0.01).estimated
    assert "The first row" in repr(found) and "The first row" in found._repr_html_()
