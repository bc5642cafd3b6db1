"""Weights, exposure and censoring; and the estimators' own likelihoods and priors."""

import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
import torch
from support import BRIEF, LinearProblem

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, DubietyError, methods


@pytest.fixture
def g():
    return np.random.default_rng(0)


def brief(**options):
    return BayesianRegressor(BRIEF, 6, "quick", **options)


def test_a_weighted_fit_finds_the_weighted_mean(g):
    x, second = g.normal(size=(1500, 1)), g.random(1500) < 0.5
    y, weight = x[:, 0] + 4 * second + g.normal(0, 0.5, 1500), np.where(second, 3.0, 1.0)
    model = BayesianRegressor(effort="quick").fit(x, y, sample_weight=weight)
    assert np.average(model.predict(x) - y, weights=weight) == pytest.approx(0, abs=0.1)
    odds = BayesianClassifier(effort="quick").fit(x, second, weight).predict_proba(x)
    assert odds[:, 1].mean() == pytest.approx(np.average(second, weights=weight), abs=0.02)


def test_weights_are_relative_and_zero_drops_a_row(g):
    x, y, weight = g.normal(size=(80, 2)), g.normal(size=80), g.integers(0, 3, 80)
    y[weight == 0] *= 1e3
    kept = weight > 0
    expected = brief().fit(x[kept], y[kept], weight[kept]).predict(x)
    np.testing.assert_array_equal(brief().fit(x, y, 1000 * weight).predict(x), expected)


def test_weights_give_the_exact_posterior_of_their_effective_sample():
    problem, weight = LinearProblem(), torch.rand(40).double() ** 2
    counted = weight * weight.sum() / weight.square().sum() / 0.5**2
    precision = problem.design.T * counted @ problem.design + torch.eye(4) / 4
    problem.mean, problem.precision = (
        precision.inverse() @ problem.design.T @ (counted * problem.y),
        precision,
    )
    white = problem.whitened(problem.fit("mclmc", sample_weight=weight), 2000)
    torch.testing.assert_close(white.mean(0), torch.zeros(4).double(), atol=0.15, rtol=0)
    torch.testing.assert_close(white.T.cov(), torch.eye(4).double(), atol=0.2, rtol=0)


@pytest.mark.parametrize("kind", ["counts", "claims", "signed", "poisson"])
def test_a_fit_with_exposure_finds_the_rate(g, kind, tmp_path):
    x = g.uniform(-1, 1, (8000, 1))
    exposure, rate = g.uniform(0.05, 1, 8000) * (2 + x[:, 0]), np.exp(0.5 * x[:, 0])
    y = g.poisson(exposure * rate).astype(float)
    if kind == "claims":
        y = g.gamma(2 * y, 0.5)
    elif kind == "signed":
        y = exposure * g.normal(rate, 1)
    model = BayesianRegressor(effort="quick", likelihood="poisson" if kind == "poisson" else "auto")
    model.fit(x, y, exposure=exposure).save(tmp_path / "m.dub")
    model, grid = dubiety.load(tmp_path / "m.dub"), np.array([[-0.7], [0], [0.7]])
    np.testing.assert_allclose(model.predict(grid, exposure=1), np.exp(0.5 * grid[:, 0]), rtol=0.12)
    each = np.array([0.1, 2, 900])
    np.testing.assert_allclose(
        model.predict(grid, exposure=each), each * model.predict(grid, exposure=1)
    )
    lower, upper = model.predict_interval(x[:500], exposure=exposure[:500])
    assert ((lower <= y[:500]) & (y[:500] <= upper)).mean() > 0.87
    with pytest.raises(DubietyError, match="needs one to predict"):
        model.predict(grid)


@pytest.mark.parametrize("follow_up", ["random", "fixed"])
def test_a_fit_with_two_fifths_censored_finds_the_median(g, follow_up):
    x = g.uniform(-1, 1, (2000, 1))
    time = 100 * np.exp(0.7 * x[:, 0]) * g.weibull(1.5, 2000)
    end = g.exponential(160, 2000) if follow_up == "random" else np.quantile(time, 0.6)
    assert (time > end).mean() == pytest.approx(0.4, abs=0.03)
    model = BayesianRegressor(effort="quick").fit(x, np.minimum(time, end), censored=time > end)
    grid = np.array([-0.7, 0, 0.5])
    median = model.predict_dist(grid[:, None]).quantile(0.5)
    np.testing.assert_allclose(median, 100 * np.exp(0.7 * grid) * np.log(2) ** (1 / 1.5), rtol=0.1)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, {"sample_weight": [-1.0] + [1.0] * 29}, "cannot be negative, but row 0"),
        ({}, {"sample_weight": [np.nan] + [1.0] * 29}, "sample_weight holds NaN"),
        ({}, {"sample_weight": [0.0] * 30}, "Every sample_weight is zero"),
        ({}, {"sample_weight": [1.0] * 29}, "sample_weight has 29"),
        ({}, {"exposure": [1.0] * 29 + [0.0]}, "above zero, but row 29"),
        ({}, {"censored": [2] * 30}, "true or false"),
        ({}, {"censored": [True] * 30}, "Every row is censored"),
        ({}, {"censored": [1, 0] * 15, "sample_weight": [1, 0] * 15}, "Every row is censored"),
        ({"method": "pbp"}, {"sample_weight": range(30)}, "pbp cannot take sample_weight"),
        ({"method": "nngp"}, {"exposure": range(1, 31)}, "cannot take exposure"),
        ({"likelihood": "student_t"}, {"censored": [True, False] * 15}, "cannot take censored"),
        ({"likelihood": "categorical"}, {}, "for BayesianClassifier"),
    ],
)
def test_refusals(g, options, given, message):
    with pytest.raises(DubietyError, match=message):
        BayesianRegressor(**options).fit(g.normal(size=(30, 1)), g.normal(size=30), **given)


def test_a_method_changes_the_model_only_if_it_must(g):
    x = g.normal(size=(100, 1))
    y = g.poisson(np.exp(x[:, 0]))
    fits = [
        BayesianRegressor(m).fit(x, y) for m in (BRIEF, methods.VI(epochs=5), methods.PBP(epochs=2))
    ]
    sampled, variational, filtered = (fit.posterior_.predictor.likelihood for fit in fits)
    assert sampled == variational
    assert fits[0].fitted_.widths == fits[1].fitted_.widths
    assert filtered.name == "gaussian"
    assert "since pbp takes no other" in fits[2].summary()


@pytest.mark.parametrize("likelihood", ["ordinal", "negative_binomial", "gaussian"])
def test_a_stated_likelihood_and_prior_are_used_and_saved(g, likelihood, tmp_path):
    x = g.normal(size=(200, 1))
    y, prior = g.poisson(np.exp(x[:, 0] / 2)), dubiety.priors.Normal(0.7)
    brief(likelihood=likelihood, prior=prior).fit(x, y).save(tmp_path / "m.dub")
    model = dubiety.load(tmp_path / "m.dub")
    assert (model.posterior_.predictor.likelihood.name, model.prior) == (likelihood, prior)
    assert "Normal(std=0.7)" in model.summary()
    assert model.predict([[1.0]]).item() == pytest.approx(np.exp(0.5), abs=0.4)


@pytest.mark.parametrize("likelihood", ["bernoulli", "ordinal"])
def test_a_classifier_takes_other_likelihoods(g, likelihood):
    x = g.normal(size=(200, 1))
    model = BayesianClassifier(BRIEF, 6, likelihood=likelihood).fit(
        x, np.where(x[:, 0] > 0, "b", "a")
    )
    assert model.predict([[-1], [1]]).tolist() == ["a", "b"]
    assert model.sample_encoded(model.encode(x[:3]), 5).shape == (5, 3, 2)


def gamma(f):
    return torch.distributions.Gamma(f[:, 1].exp(), (f[:, 1] - f[:, 0]).exp())


def test_a_function_is_given_again_to_load_and_goes_with_a_pickle(g, tmp_path):
    x = g.normal(size=(200, 1))
    model = brief(likelihood=gamma).fit(x, g.gamma(3, np.exp(x[:, 0] / 2) / 3))
    assert model.predict([[0.0]]).item() == pytest.approx(1, abs=0.2)
    model.save(tmp_path / "m.dub")
    for other in (
        dubiety.load(tmp_path / "m.dub", likelihood=gamma),
        pickle.loads(pickle.dumps(model)),
    ):
        np.testing.assert_array_equal(other.predict(x), model.predict(x))
    with pytest.raises(DubietyError, match=r"of your own \(gamma\)"):
        dubiety.load(tmp_path / "m.dub")
    with pytest.raises(DubietyError, match="not the likelihood that was saved"):
        dubiety.load(tmp_path / "m.dub", likelihood=lambda f: gamma(2 * f))


def test_a_pickle_names_no_private_module_and_holds_no_row(g):
    x = g.normal(size=(60, 3))
    model = brief(prior=dubiety.priors.Normal()).fit(x, g.exponential(size=60))
    content = pickle.dumps(model)
    texts = [value for _, value, _ in pickletools.genops(content) if isinstance(value, str)]
    assert [text for text in texts if text.startswith("dubiety")] == ["dubiety"]
    assert not any(row.tobytes() in content for row in model.encode(x))
    again = pickle.loads(content)
    assert again.get_params() == model.get_params()
    np.testing.assert_array_equal(again.predict(x), model.predict(x))


def test_named_targets_are_matched_by_name(g):
    x = g.normal(size=(100, 1))
    y = pd.DataFrame({"up": 50 + x[:, 0], "down": -x[:, 0]}) + g.normal(0, 0.1, (100, 2))
    model, swapped = brief().fit(x, y), y[["down", "up"]]
    assert model.score(x, swapped) == model.score(x, y) > 0.9
    assert model.predict_dist(x).log_prob(swapped).equal(model.predict_dist(x).log_prob(y))
    with pytest.raises(DubietyError, match="lacks targets that the fit had: 'up'"):
        model.score(x, y.rename(columns={"up": "other"}))


@pytest.mark.parametrize("at_least", [False, True])
def test_a_study_in_whole_days_may_end_either_way(g, at_least):
    x, days = g.normal(size=(600, 1)), g.geometric(0.1, 600)
    censored = days >= 8 if at_least else days > 8
    model = BayesianRegressor(effort="quick").fit(x, days.clip(max=8), censored=censored)
    p = model.predict_dist([[0.0]])
    assert p.cdf(7).item() == pytest.approx(1 - 0.9**7, abs=0.06)
    assert p.cdf(8).item() == pytest.approx(1 - 0.9**8, abs=0.1)


def test_a_capped_rate_with_an_exposure(g):
    x, exposure = g.normal(size=(300, 1)), g.uniform(0.5, 8, 300)
    y = np.minimum(g.normal(0.7 + 0.2 * x[:, 0], 0.2), 0.9) * exposure
    model = BayesianRegressor(effort="quick").fit(x, y, exposure=exposure)
    assert model.predict(x, exposure=exposure).mean() == pytest.approx(y.mean(), rel=0.04)


def test_ordinal_classes_keep_the_order_that_they_were_given(g):
    x, names = g.normal(size=(200, 1)), ["low", "medium", "high"]
    y = pd.cut(x[:, 0], [-9, -0.5, 0.5, 9], labels=names)
    model = BayesianClassifier(BRIEF, (), likelihood="ordinal")
    assert model.fit(x, y).predict([[-2], [0], [2]]).tolist() == model.classes_.tolist() == names
    with pytest.raises(DubietyError, match="classes in an order"):
        model.fit(x, np.array(y))


def test_a_function_starts_from_the_targets_own_size(g):
    x, y = g.normal(size=(100, 1)), g.normal(50_000, 1000, 100)
    model = brief(likelihood=lambda f: torch.distributions.Normal(f[:, 0], f[:, 1].exp())).fit(x, y)
    np.testing.assert_allclose(
        model.predict([[0.0]], return_std=True), [[50_000], [1000]], atol=400
    )
