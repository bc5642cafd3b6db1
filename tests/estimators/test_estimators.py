import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import BRIEF

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, DubietyError, metrics


def houses(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(40, 200, rows),
            "town": rng.choice(["north", "south", "west"], rows),
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.uniform(0, 80, rows)),
            "id": [f"house {seed}-{i}" for i in range(rows)],
        }
    )
    price = 2000 * frame["area"] + 9e4 * (frame["town"] == "west") + rng.normal(0, 1e4, rows)
    return frame, price


@pytest.fixture(scope="module")
def regressor():
    return BayesianRegressor(effort="quick").fit(*houses(300))


@pytest.mark.parametrize("kind", [BayesianRegressor, BayesianClassifier])
@pytest.mark.parametrize(
    "options",
    [{"method": BRIEF, "effort": "quick", "hidden": 8}, pytest.param({}, marks=pytest.mark.slow)],
    ids=["brief", "default"],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_contract(kind, options):
    # A weight of 2 does not make a posterior surer, as a second copy of the row would.
    relative = {
        f"check_sample_weight_equivalence_on_{form}_data": "relative"
        for form in ("dense", "sparse")
    }
    results = check_estimator(kind(**options), expected_failed_checks=relative, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


def test_a_raw_frame_gives_honest_intervals_in_its_own_units(regressor):
    frame, price = houses(2000, seed=1)
    mean, std = regressor.predict(frame, return_std=True)
    lower, upper = regressor.predict_interval(frame, 0.9)
    assert np.sqrt(np.mean((mean - price) ** 2)) < 1.15e4
    assert 0.9e4 < np.median(std) < 1.3e4
    assert 0.86 < np.mean((lower < price) & (price < upper)) < 0.95


def test_columns_are_matched_by_name(regressor):
    frame = houses(9, seed=1)[0]
    shuffled = frame[["town", "age", "area"]].assign(other=1)
    np.testing.assert_array_equal(regressor.predict(shuffled), regressor.predict(frame))
    with pytest.raises(DubietyError, match=r"lacks .*'area'"):
        regressor.predict(frame.drop(columns="area"))


def test_doubt_grows_away_from_the_data_and_stays_finite(regressor):
    areas = [120, 400, 2000, 1e9, 1e300]
    p = regressor.predict_dist(pd.DataFrame({"area": areas, "town": "west", "age": 30}))
    assert (p.epistemic_std.diff() > 0).all()
    assert p.epistemic_std[1] > 5 * p.epistemic_std[0]
    assert all(v.isfinite().all() for v in (p.mean, p.std, *p.interval(0.99), p.log_prob([0] * 5)))


def test_what_the_fit_never_saw_widens_the_interval(regressor):
    frame = pd.DataFrame({"area": [120, 120, None], "town": ["west", "east", "west"], "age": 30})
    usual, *novel = regressor.predict_dist(frame).epistemic_std
    assert min(novel) > 3 * usual


@pytest.mark.slow
def test_the_evidence_chooses_no_hidden_layer_for_a_straight_line():
    x = np.random.default_rng(0).normal(size=(100, 3))
    model = BayesianRegressor("laplace", "evidence", "quick").fit(x[:, :2], x @ [1, 2, 0.5])
    assert model.fitted_.widths == [3, 2]  # a mean and its noise, as under any method
    assert "none, chosen by log evidence" in model.summary()


def test_several_targets():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = x * [1, 1000] + np.random.default_rng(1).normal(size=(200, 2)) * [0.3, 100]
    mean, std = BayesianRegressor(effort="quick").fit(x, y).predict(x, return_std=True)
    assert mean.shape == (200, 2)
    np.testing.assert_allclose(np.median(std, 0), [0.3, 100], rtol=0.25)


def test_the_density_does_not_spike_on_a_rounded_target():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    y = np.round(x[:, 0] / 2 + 0.1 * rng.normal(size=300))
    p = BayesianRegressor(effort="quick").fit(x, y).predict_dist(x)
    assert p.log_prob(y).max() <= 0
    assert metrics.log_likelihood(p, y) > -0.6


def test_string_labels_and_saving(regressor, tmp_path):
    frame, price = houses(200)
    labels = np.where(price > price.median(), "dear", "cheap")
    classifier = BayesianClassifier(effort="quick").fit(frame, labels)
    assert classifier.score(frame, labels) > 0.9
    for model, y in [(classifier, labels), (regressor, price)]:
        model.save(tmp_path / "model.dub")
        loaded = dubiety.load(tmp_path / "model.dub")
        np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)
        assert loaded.predict_dist(frame).log_prob(y).equal(model.predict_dist(frame).log_prob(y))
        assert (loaded.get_params(), loaded.summary()) == (model.get_params(), model.summary())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y.mask(y.index == 3)), "y holds NaN .* row 3"),
        (lambda x, y: (x, y.mask(y.index == 3, np.inf)), "y holds infinity at row 3"),
        (lambda x, y: (x[:0], y[:0]), "no rows"),
        (lambda x, y: (x, y[:5]), "20 rows, but y has 5"),
        (lambda x, y: (x, x["town"]), "could not convert string"),
        (lambda x, y: (x.assign(area=[*range(19), "lots"]), y), "'area' .* row 20 has 'lots'"),
        (lambda x, y: (x.rename(columns={"age": "area"}), y), "several columns called 'area'"),
    ],
)
def test_a_refused_fit_names_the_cause_and_keeps_the_earlier_one(regressor, spoil, message):
    frame, price = houses(20)
    before = regressor.predict(frame)
    with pytest.raises(DubietyError, match=message):
        regressor.fit(*spoil(frame, price))
    np.testing.assert_array_equal(regressor.predict(frame), before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["digits", "breast_cancer", "wine"])
def test_log_loss_beats_scikit_learns_classifiers(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    perceptron = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    ours, *theirs = (
        cross_val_score(model, x, y, cv=folds, scoring="neg_log_loss").mean()
        for model in (BayesianClassifier(), perceptron, HistGradientBoostingClassifier())
    )
    assert ours > max(theirs)
