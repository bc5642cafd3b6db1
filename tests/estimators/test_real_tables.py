"""Frames as they come."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from support import BRIEF

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, DubietyError, metrics
from dubiety.analysis import cross_validation, inspection, splits
from dubiety.analysis.observed import Observed
from dubiety.estimators import validation
from dubiety.tables import TableWarning, as_table, read_table
from dubiety.tables.encode import Encoder

pytestmark = pytest.mark.filterwarnings("ignore::dubiety.tables.TableWarning")


def brief(kind=BayesianRegressor):
    return kind(method=BRIEF, effort="quick", hidden=(16, 16))


def shops(rows, seed=0):
    rng = np.random.default_rng(seed)
    day = pd.Timestamp("2023-01-02") + pd.to_timedelta(rng.integers(0, 200, rows), "D")
    staff = rng.normal(10, 2, rows)
    frame = pd.DataFrame(
        {
            "ShopId": rng.permutation(rows),
            "day": day,
            "staff": staff,
            "desks": staff + rng.normal(0, 0.2, rows),
            "open late": rng.random(rows) < 0.5,
            "region": rng.choice(["north", "south", None], rows),
            "noise": rng.normal(size=rows),
            "country": "UK",
            "remarks": [f"Visit {seed}-{i} went well enough." for i in range(rows)],
        }
    )
    weekly = 4 * np.cos(2 * np.pi * day.day_of_week / 7)
    return frame, np.asarray(3 * staff + weekly + rng.normal(size=rows))


@pytest.fixture(scope="module")
def model():
    return brief().fit(*shops(400))


def test_the_summary_says_how_each_column_was_read(model):
    for line in [
        "ShopId: left out: it is an id",
        "day: date, with weekday",
        "open late: yes or no",
        "region: category, 3 levels, one for missing",
        "country: left out: it is constant",
        "remarks: left out: its cells hardly repeat",
    ]:
        assert line in model.summary()
    frame, y = shops(300, seed=1)
    assert metrics.rmse(model.predict_dist(frame), y) < 1.3


def test_polars_is_read_as_pandas_is(model):
    polars = pytest.importorskip("polars")
    frame = shops(400)[0]
    theirs = polars.from_pandas(frame).with_columns(polars.col("day").dt.date())
    np.testing.assert_array_equal(model.encode(theirs.lazy()), model.encode(frame))
    fitted = BayesianRegressor("map", 2, "quick").fit(theirs, polars.Series(shops(400)[1]))
    assert fitted.encoder_.describe() == model.encoder_.describe()
    assert list(fitted.feature_names_in_) == list(frame)


def test_rows_unlike_the_training_rows_are_flagged_with_the_reason(model):
    frame = shops(1000, seed=1)[0]
    assert (model.unusual(frame) != "").mean() < 0.02
    odd = frame[:4].assign(staff=[10, 40, 8, None], desks=[10, 10, 12, 10])
    odd["region"] = ["east", "north", "north", "north"]
    assert model.unusual(odd).tolist() == [
        "region has an unseen label",
        "staff is outside the training range",
        "an unusual combination of values",
        "staff is missing",
    ]


def test_training_rows_are_recognised(model):
    share = model.encoder_.fingerprint.share
    assert share(model.encode(shops(400)[0][::-2])) > 0.8
    assert share(model.encode(shops(400, seed=1)[0])) == 0


def test_relevance_and_effects_recover_the_function(model):
    frame = shops(300, seed=1)[0]
    found = inspection.relevance(model, frame)
    assert found["day"] > 5 * max(found["noise"], found["region"])
    curves = [inspection.effect(model, frame, name) for name in ("staff", "desks")]
    slopes = [np.polyfit(curve.points, curve.mean[:, 0], 1)[0] for curve in curves]
    assert sum(slopes) == pytest.approx(3, abs=0.6)
    assert (curves[0].lower < curves[0].upper).all()


def test_skewed_columns_and_wild_values_do_not_hide_the_signal():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(800, 2))
    y = z.sum(1) + 0.2 * rng.normal(size=800)
    x = pd.DataFrame({"income": np.exp(3 * z[:, 0]), "size": z[:, 1]})
    x.loc[0, "size"], y[1] = 1e12, -1e12
    fitted = brief().fit(x[:400], y[:400])
    assert metrics.rmse(fitted.predict_dist(x[400:]), y[400:]) < 0.33
    assert all(word in fitted.summary() for word in ("skewed", "wild values", "-1e+12"))


def test_a_positive_skewed_target(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1400, 1))
    y = np.exp(5 + x[:, 0] + 0.5 * rng.normal(size=1400))
    brief().fit(x[:400], y[:400]).save(tmp_path / "model.dub")
    fitted, truth = (
        dubiety.load(tmp_path / "model.dub"),
        stats.lognorm(0.5, 0, np.exp(5 + x[400:, 0])),
    )
    p = fitted.predict_dist(x[400:])
    assert metrics.log_likelihood(p, y[400:]) > truth.logpdf(y[400:]).mean() - 0.05
    assert 0.86 < metrics.coverage(p, y[400:]) < 0.94
    assert np.median(p.mean.numpy() / truth.mean()) == pytest.approx(1, abs=0.1)
    assert np.median(p.std.numpy() / truth.std()) == pytest.approx(1, abs=0.35)
    far = fitted.predict_dist([[-1e30], [0], [1e30]])
    assert (far.interval(0.999)[0] >= 0).all()
    assert all(v.isfinite().all() for v in (far.mean, far.std, *far.interval(0.999)))


def test_a_skewed_target_with_zeros():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1400, 1))
    y = np.exp(x[:, 0] + 0.5 * rng.normal(size=1400)) * (rng.random(1400) < 0.7)
    p = brief().fit(x[:400], y[:400]).predict_dist(x[400:])
    assert p.interval(0.9)[0].min() == 0
    assert 0.85 < metrics.coverage(p, y[400:]) < 0.99


def test_an_outlier_does_not_make_a_target_skewed():
    x, y = np.random.default_rng(0).normal(50, 5, (2, 200))
    assert "scale" not in brief().fit(x[:, None], np.append(y[1:], 300)).fitted_.remarks[0]


@pytest.mark.parametrize(
    ("column", "reading"),
    [
        (["1", "2", "3 or more"] * 10, "2 of them look like numbers"),
        (["1st", "2nd", "3rd"] * 10, "category"),
        (pd.Categorical([1, 2, 3] * 10), "category"),
        ([f"{i} kg" for i in range(30)], "number in kg"),
        ([f"{i % 24}.00.00" for i in range(30)], "time of day"),
        (pd.to_timedelta(range(30), "h"), "number"),
        (pd.array([1, None, 3] * 10, "Int64"), "number, with missing"),
        ([True, None, False] * 10, "yes or no, with missing"),
        (list(range(1990, 2020)), "number"),
        ([[i] for i in range(30)], "left out"),
        ([None] * 30, "it is empty"),
    ],
)
def test_kinds_of_column(column, reading):
    assert reading in Encoder.of(pd.DataFrame({"a": column})).describe()["a"]


def test_cross_validation_never_scores_a_fitted_row():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 30)), rng.normal(size=60)
    found = cross_validation.cross_validate(BayesianRegressor("map", 30, "quick"), x, y, folds=3)
    assert sorted(found.y) == sorted(y)
    assert all(scores["rmse"] > 0.85 * y.std() for scores in found.scores().values())


def test_a_class_seen_once_is_never_held_out():
    y = np.array(["a"] * 20 + ["b"] * 2 + ["c"])
    folds = [fold.test for fold in splits.split(Observed.of(np.ones((23, 1)), y), True, 5, 0)]
    assert sorted(np.concatenate(folds)) == list(range(22))
    assert all(set(np.delete(y, fold)) == set(y) for fold in folds)
    x = np.arange(23.0)[:, None]
    found = cross_validation.cross_validate(BayesianClassifier("map", 2, "quick"), x, y, folds=1)
    assert found.scores()["no inputs"]["accuracy"] == (found.y == "a").mean()


@pytest.mark.parametrize(
    "names",
    [
        [2019, 2020, 2021],
        [0, 1, 2],
        [2, 0, 1],
        [0, 2, 5],
        ["a", 7, 0.5],
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", "")]),
        pd.date_range("2024-01-01", periods=3),
    ],
    ids=str,
)
def test_any_names_are_matched_by_name(names):
    values = np.random.default_rng(0).normal(size=(20, 3))
    frame = pd.DataFrame(values, columns=names)
    fitted = BayesianRegressor("map", [], "quick").fit(frame, values[:, 0])
    for later in (frame.iloc[:, [1, 2, 0]], frame.iloc[:, ::-1], values, sparse.csr_array(values)):
        np.testing.assert_array_equal(fitted.encode(later), fitted.encode(frame))


def test_a_series_is_matched_to_the_rows_by_its_index():
    frame = pd.DataFrame({"a": [1, 2, 3]}, ["p", "q", "r"])
    assert validation.as_targets(frame["a"][::-1], frame).tolist() == [1, 2, 3]
    assert validation.as_targets(pd.Series([3, 2, 1]), frame).tolist() == [3, 2, 1]
    with pytest.warns(TableWarning, match="matched by index"):
        validation.as_targets(pd.Series([3, 2, 1], [2, 1, 0]), frame.reset_index())
    frame.index = ["p", "p", "r"]
    with pytest.raises(DubietyError, match="its labels repeat"):
        validation.as_targets(frame["a"][::-1], frame)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [([True, False], [False, True]), ([7, 2], [2, 7]), ([1, "x"], ["1", "x"])],
)
def test_labels_held_as_objects(labels, classes):
    fitted = BayesianClassifier("map", [], "quick").fit(
        np.eye(6), pd.Series(labels * 3, dtype=object)
    )
    assert fitted.classes_.tolist() == classes


def test_a_target_from_a_file_is_read_with_its_options(tmp_path):
    (tmp_path / "t.csv").write_text("a;y;kind\n1;1.500;1\n2;2.250;2\n3;-7;1\n")
    frame = read_table(tmp_path / "t.csv", decimal=",", missing=[-7])
    assert validation.as_targets(frame["y"][:2], frame[:2]).tolist() == [1500, 2250]
    assert validation.as_targets(frame["kind"], frame).tolist() == ["1", "2", "1"]
    with pytest.raises(DubietyError, match="missing value"):
        validation.as_targets(frame["y"], frame)


def test_a_missing_code_in_the_target_is_refused_unless_kept():
    frame = pd.DataFrame({"a": np.linspace(10, 20, 40)})
    y = frame["a"].mask(frame.index < 4, -999)
    with pytest.raises(DubietyError, match=r"keep=\[-999\]"):
        brief().fit(frame, y)
    assert validation.as_targets(y, as_table(frame, keep=[-999])).min() == -999
