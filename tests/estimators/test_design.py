import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LassoCV, Ridge, RidgeCV
from sklearn.metrics import log_loss
from support import settings_table

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, metrics
from dubiety.estimators.design import linear
from dubiety.estimators.design.effects import Effects
from dubiety.estimators.networks import dense_network
from dubiety.inference import holdout


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2))


def test_effects_find_the_scale_and_never_use_a_rows_own_target():
    rng = np.random.default_rng(0)
    codes, weight = np.arange(20_000) % 5000, np.ones(20_000)
    y = (rng.normal(0, 0.5, 5000)[codes] + rng.normal(size=20_000))[:, None]
    found = Effects.of(codes, 5001, y, weight)
    exact = np.bincount(codes, y[:, 0]) / (4 + 1 / 0.25)
    np.testing.assert_allclose(found.table[:-1, 0], exact, rtol=0.1)
    assert (found.table[-1, 0], found.doubt[-1]) == (0, 1)
    y[7] += 3
    assert Effects.of(codes, 5001, y, weight).own[7] == pytest.approx(found.own[7])


@pytest.mark.parametrize("columns", [6, 50])
def test_ridge_and_its_left_out_fit_are_exact(columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, columns))
    y = x[:, :1] + rng.normal(size=(10, 1))
    ridge = linear.Ridge.of(x, y)
    reference = Ridge(10 * ridge.penalty, fit_intercept=False)
    np.testing.assert_allclose(ridge.weights()[:, 0], reference.fit(x, y[:, 0]).coef_, atol=1e-8)
    fold = holdout.folds(10, 5, 0)[0]
    left_out = reference.fit(np.delete(x, fold, 0), np.delete(y, fold)).predict(x[fold])
    np.testing.assert_allclose(ridge.out_of_fold(x, y)[fold, 0], left_out, atol=1e-6)


def test_forward_selection_finds_lines_and_squares_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(120, 800)), rng.normal(size=(120, 1))
    y = 2 * x[:, [5]] - x[:, [400]] + x[:, [77]] ** 2 + 0.3 * noise
    assert linear.forward_selection(x, y - y.mean())[0] == [5, 77, 400]
    assert linear.forward_selection(x, noise - noise.mean())[0] == []


def test_detail_goes_to_the_number_that_needs_it():
    model = BayesianRegressor(effort="quick").fit(*settings_table(900, 0))
    setting, x, _ = model.encoder_.columns
    assert (len(setting.curves[0][0]), x.width) == (60, 1)
    frame, y = settings_table(2000, 1)
    assert rmse(model.predict(frame), y) < 0.26


@pytest.fixture(scope="module")
def sparse():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(560, 2000))
    y = x[:, :5] @ [3, -2, 2, 1.5, 1] + rng.normal(size=560)
    return BayesianRegressor(effort="quick").fit(x[:60], y[:60]), x, y


def test_few_relevant_columns_among_thousands(sparse):
    model, x, y = sparse
    lasso = LassoCV(eps=0.02, tol=0.01, cv=3).fit(x[:60], y[:60])
    assert rmse(model.predict(x[60:]), y[60:]) < 1.1 * rmse(lasso.predict(x[60:]), y[60:])
    assert 0.8 < metrics.coverage(model.predict_dist(x[60:]), y[60:]) < 0.97


def test_a_projection_is_saved_and_folded_into_sampled_weights(sparse, tmp_path):
    model, x = sparse[0], sparse[1][60:70]
    model.save(tmp_path / "model.dub")
    np.testing.assert_array_equal(dubiety.load(tmp_path / "model.dub").predict(x), model.predict(x))
    posterior, encoded = model.posterior_, torch.from_numpy(model.encode(x))
    weights = posterior.sample_weights(posterior.states[..., 0].numel())
    network = dense_network([encoded.shape[1], *model.fitted_.widths[1:]], "relu")
    outputs = torch.vmap(lambda w: torch.func.functional_call(network, w, encoded))(weights)
    np.testing.assert_allclose(outputs.mean(0)[:, 0], model.predict(x), atol=1e-3)
    with pytest.raises(dubiety.DubietyError, match="2,001 columns"):
        posterior.predict(encoded[:, :9])


def test_collinear_columns_whose_small_differences_matter():
    rng = np.random.default_rng(0)
    peaks = np.exp(-(((np.linspace(0, 1, 80) - rng.uniform(size=(6, 1))) / 0.2) ** 2))
    amounts = rng.normal(size=(700, 6)) * np.logspace(0, -1.5, 6)
    x = amounts @ peaks + rng.normal(0, 0.001, (700, 80))
    y = 20 * amounts[:, 5] + rng.normal(0, 0.1, 700)
    model = BayesianRegressor().fit(x[:200], y[:200])
    ridge = RidgeCV(np.logspace(-6, 2, 20)).fit(x[:200], y[:200])
    assert rmse(model.predict(x[200:]), y[200:]) < 1.1 * rmse(ridge.predict(x[200:]), y[200:])
    assert 0.83 < metrics.coverage(model.predict_dist(x[200:]), y[200:]) < 0.96


@pytest.mark.parametrize(("levels", "rows"), [(40, 2000), (200, 6000), (3000, 9000)])
def test_labels_are_pooled_and_an_unseen_one_widens_by_their_scale(levels, rows):
    rng = np.random.default_rng(0)
    effects, codes = rng.normal(0, 2, levels), rng.integers(levels, size=rows + 1000)
    frame = pd.DataFrame({"shop": [f"s{c}" for c in codes], "x": rng.normal(size=len(codes))})
    y = frame["x"].to_numpy() + effects[codes] + rng.normal(0, 0.5, len(codes))
    model = BayesianRegressor().fit(frame[:rows], y[:rows])
    assert model.fitted_.widths[0] < 100
    counts = np.bincount(codes[:rows], minlength=levels)[codes[rows:]]
    least = np.sqrt(np.mean(0.25 + 1 / (1 / 4 + counts / 0.25)))
    assert rmse(model.predict(frame[rows:]), y[rows:]) < 1.1 * least
    assert 0.85 < metrics.coverage(model.predict_dist(frame[rows:]), y[rows:]) < 0.95
    mean, std = model.predict(frame[:50].assign(shop="new"), return_std=True)
    assert np.median(std) == pytest.approx(np.hypot(effects.std(), 0.5), rel=0.3)
    assert rmse(mean, frame["x"][:50] + effects.mean()) < 0.8


def test_labels_without_an_effect_do_not_make_a_classifier_sure():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": [f"s{c}" for c in rng.integers(1000, size=4000)]})
    model = BayesianClassifier(effort="quick").fit(frame, rng.integers(3, size=4000))
    assert np.abs(model.predict_proba(frame) - 1 / 3).max() < 0.1


def test_classes_that_can_be_told_apart_do_not_make_it_certain():
    x, y = load_breast_cancer(return_X_y=True)
    model = BayesianClassifier().fit(x[::2], y[::2])
    assert model.posterior_.sample_functions(model.encode(x), 32).std() < 30
    assert log_loss(y[1::2], model.predict_proba(x[1::2])) < 0.16


@pytest.mark.slow
def test_a_repeated_target_does_not_count_twice():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 25))
    y = np.sin(x[:, 0]) + rng.normal(0, 0.5, 1300)
    y = np.stack([y, 100 - 50 * y], 1)
    model = BayesianRegressor().fit(x[:300], y[:300])
    assert "each counts 0.5" in model.summary()
    assert 0.85 < metrics.coverage(model.predict_dist(x[300:]), y[300:]) < 0.95


def test_copied_rows_are_no_new_evidence_but_rows_equal_by_chance_are():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 20))
    y = x[:, 0] + rng.normal(size=600)
    model = BayesianRegressor(effort="quick").fit(x[:100].repeat(2, 0), y[:100].repeat(2))
    assert "100 rows repeat others" in model.summary()
    assert metrics.coverage(model.predict_dist(x[100:]), y[100:]) > 0.8
    coins = BayesianClassifier(effort="quick").fit(x[:, :6] > 0, y > 0)
    assert "repeat others" not in coins.summary()


@pytest.mark.slow
def test_a_wide_table_with_many_classes_or_alike_targets_or_light_rows():
    rng = np.random.default_rng(0)
    x, label = rng.normal(size=(900, 300)), np.arange(900) % 16
    marked = x + 5 * np.eye(300)[label]
    model = BayesianClassifier().fit(marked[:400], label[:400])
    assert model.score(marked[400:], label[400:]) > 0.9
    y = x[:, :1] + rng.normal(size=(900, 1)) + rng.normal(0, 0.3, (900, 4))
    model = BayesianRegressor().fit(x[:150], y[:150])
    assert metrics.coverage(model.predict_dist(x[150:]), y[150:]) > 0.82
    y, weight = 2 * x[:, 0] + rng.normal(0, 0.5, 900), np.repeat([1, 0.001], 100)
    y[100:200] *= -1
    model = BayesianRegressor().fit(x[:200], y[:200], weight)
    assert rmse(model.predict(x[200:]), y[200:]) < 0.7
