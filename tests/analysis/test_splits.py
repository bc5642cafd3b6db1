"""Honest splits, and noticing that a table needs one."""

import numpy as np
import pandas as pd
import pytest

from dubiety import BayesianClassifier, DubietyError
from dubiety.analysis import dependence, splits
from dubiety.analysis.cross_validation import MODEL, cross_validate
from dubiety.analysis.observed import Observed


@pytest.mark.parametrize("folds", [1, 2, 5])
@pytest.mark.parametrize("roles", [["group"], ["time"], ["group", "time"]])
def test_no_fold_is_fitted_to_its_groups_or_its_future(roles, folds):
    rng = np.random.default_rng(folds)
    given = {role: rng.integers(30, size=600).astype(float) for role in roles}
    rows = Observed.of(np.zeros((600, 1)), np.zeros(600), **given)
    found = splits.split(rows, False, folds, 0)
    tested = np.concatenate([fold.test for fold in found])
    assert len(found) == folds
    assert len(set(tested)) == len(tested) >= 40
    for fold in found:
        train, test = rows[fold.train], rows[fold.test]
        assert "group" not in roles or not set(train.group) & set(test.group)
        assert "time" not in roles or train.time.max() < test.time.min()


@pytest.mark.parametrize(("role", "message"), [("group", "one group"), ("time", "same time")])
def test_a_split_needs_two_values(role, message):
    rows = Observed.of(np.zeros((50, 1)), np.zeros(50), **{role: np.ones(50)})
    with pytest.raises(DubietyError, match=message):
        splits.split(rows, False, None, 0)


def test_a_class_that_appears_later_counts_as_missed():
    y = np.array(["b", "c"] * 20 + ["a"] * 10)
    model, x = BayesianClassifier("map", 2, "quick"), (y == "b")[:, None] * 1.0
    scores = cross_validate(model, x, y, folds=1, time=np.arange(50.0)).scores()[MODEL]
    assert scores["accuracy"] == 0
    assert scores["log_likelihood"] == pytest.approx(np.log(0.5 / 40.5))


def noticed(columns, y, unused=None, classes=False):
    rows = Observed.of(pd.DataFrame(columns), y)
    return dependence.notice(rows, classes, None if unused is None else pd.DataFrame(unused))


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize(("patients", "visits"), [(40, 10), (300, 3)])
@pytest.mark.parametrize("how", ["copies", "one", "rounded", "jittered", "input", "ignored"])
def test_groups_are_noticed(how, patients, visits, classes):
    rng = np.random.default_rng(0)
    who = rng.permutation(np.arange(patients).repeat(visits))
    traits, noise = rng.normal(size=(patients, 4))[who].T, rng.normal(size=(4, len(who)))
    y, names = rng.normal(size=patients)[who] + 0.3 * noise[3], [f"p{i}" for i in who]
    columns = {
        "copies": dict(zip("abcd", traits, strict=True)),
        "one": {"a": traits[0], "pulse": noise[0]},
        "rounded": {"pulse": noise[0], **dict(zip("abcd", (10 * traits).round(), strict=True))},
        "jittered": dict(zip("abcd", traits + 0.02 * noise * [[1], [1], [1], [0]], strict=True)),
        "input": {"pulse": noise[0], "name": names},
        "ignored": {"pulse": noise[0]},
    }[how]
    unused = {"name": who} if how == "ignored" else None
    (found,) = noticed(columns, y > 0 if classes else y, unused, classes)
    assert found.option.startswith("--group name" if how in ("input", "ignored") else "--group,")
    whole = pd.Series(found.values).groupby(who).nunique() == 1
    assert whole.mean() > 0.9


def test_ordinary_columns_make_no_groups():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 1000))
    tables = [
        {"a": a, "b": b},
        {"a": a, "twice": 2 * a, "near": a + 0.01 * b},
        {"age": (12 * a).round(), "height": (5 * a + 8 * b).round(), "sex": b > 0},
        {"dose": rng.integers(5, size=1000), "heat": rng.integers(6, size=1000)},
        {"a": a, "region": rng.choice(list("abcdefghijkl"), 1000), "paid": (a > 1) * b},
        {"time": a, "x": np.linspace(0, 1, 1000)},
    ]
    for columns in tables:
        assert noticed(columns, next(iter(columns.values())) + rng.normal(size=1000)) == []


def test_the_time_that_the_target_follows_is_noticed():
    rng = np.random.default_rng(0)
    days, y = pd.date_range("2020-01-01", periods=300), rng.normal(size=300).cumsum()
    (found,) = noticed({"born": rng.permutation(days), "sold on": days}, y)
    assert found.option == "--time 'sold on'"
    assert noticed({"x": y}, y, {"day": days})[0].option == "--time day"
    assert noticed({"year": np.arange(1700, 2000)}, y)[0].option == "--time year"
