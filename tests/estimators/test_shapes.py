"""Targets that are not one symmetric hump, each against its known distribution."""

import numpy as np
import pytest
from scipy.special import expit
from support import BRIEF

from dubiety import BayesianRegressor

INF = np.inf
# A draw for each row from two inputs, the plain bounds, and words of the summary.
SHAPES = {
    "normal": (
        lambda g, a, b: 3 * np.sin(a) + b + g.normal(0, 0.5, a.shape),
        -INF,
        INF,
        "one hump",
    ),
    "heavy tails": (
        lambda g, a, b: 2 * a + g.standard_t(3, a.shape) * np.exp(0.4 * b),
        -INF,
        INF,
        "hump",
    ),
    "gamma": (lambda g, a, b: g.gamma(0.5, 200 * np.exp(0.6 * a)), 0, INF, "at least 0"),
    "waits": (lambda g, a, b: g.exponential(100 * np.exp(0.5 * a - 0.3 * b)), 0, INF, "root scale"),
    "log-normal": (lambda g, a, b: g.lognormal(10 + 0.5 * a, 0.6), 0, INF, "log scale"),
    "losses": (lambda g, a, b: -g.gamma(1.2, 50 * np.exp(0.5 * a)), -INF, 0, "at most 0"),
    "claims": (
        lambda g, a, b: g.binomial(1, expit(a - 2.5)) * g.gamma(2, 900 * np.exp(0.3 * b)),
        0,
        INF,
        "a mass at 0",
    ),
    "rare loss": (
        lambda g, a, b: g.normal(100 + 30 * a, 10) - 1100 * g.binomial(1, expit(b - 2.5)),
        -INF,
        INF,
        "3 humps",
    ),
    "rare counts": (lambda g, a, b: g.poisson(0.1 * np.exp(0.6 * a)), 0, INF, "whole numbers"),
    "wide counts": (
        lambda g, a, b: g.poisson(g.gamma(1.5, 4 * np.exp(0.5 * a))),
        0,
        INF,
        "whole numbers",
    ),
    "capped score": (
        lambda g, a, b: (105 + 8 * a - g.gamma(1.5, 12, a.shape)).clip(0, 100),
        -INF,
        100,
        "a mass at 100",
    ),
    "proportion": (lambda g, a, b: g.beta(4 * expit(1 + a), 4 * expit(-1 - a)), 0, 1, "at most 1"),
    "rating": (lambda g, a, b: g.normal(4 + 0.8 * a, 0.9).round().clip(1, 5), 1, 5, "at most 5"),
    "half stars": (
        lambda g, a, b: g.normal(7 + 1.4 * a, 1.6).round().clip(1, 10) / 2,
        0,
        5,
        "steps of 0.5",
    ),
    "two humps": (
        lambda g, a, b: g.normal(a - 3, 0.4) + 6 * g.binomial(1, expit(b)),
        -INF,
        INF,
        "3 humps",
    ),
}
QUICK = ("gamma", "claims", "rare loss", "rating")


def fitted(name, rows, **options):
    g = np.random.default_rng(7)
    x = g.uniform(-1.7, 1.7, (rows + 2000, 4))
    y = SHAPES[name][0](g, x[:, 0], x[:, 1]).astype(float)
    model = BayesianRegressor(**options).fit(x[:rows], y[:rows])
    bias = (model.predict(x[:rows]).mean() - y[:rows].mean()) / (y[:rows].std() / rows**0.5)
    return model, bias, x[rows:], y[rows:]


def crps(draws, y):
    return np.abs(draws - y).mean() - np.abs(draws - np.roll(draws, 1, 0)).mean() / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_the_default_finds_the_distribution(name):
    (draw, low, high, words), g = SHAPES[name], np.random.default_rng(1)
    model, bias, x, y = fitted(name, 2000)
    p = model.predict_dist(x)
    ours, truth = p.sample(400).numpy(), np.stack([draw(g, x[:, 0], x[:, 1]) for _ in range(400)])
    assert words in model.fitted_.remarks[0]
    assert abs(bias) < 2
    assert crps(ours, y) < 1.03 * crps(truth, y)
    assert np.mean((p.mean.numpy() - y) ** 2) < 1.03**2 * np.mean((truth.mean(0) - y) ** 2)
    assert 0.75 < np.median(p.std.numpy() / truth.std(0)) < 1.33
    assert ((ours < low) | (ours > high)).mean() < 0.002
    rank = ((ours < y).sum(0) + g.random(len(y)) * ((ours == y).sum(0) + 1)) / 401
    for level in (0.5, 0.8, 0.9, 0.98):
        assert (np.abs(rank - 0.5) < level / 2).mean() == pytest.approx(level, abs=0.04)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SHAPES],
)
def test_two_hundred_rows_give_the_right_average_and_honest_intervals(name):
    model, bias, x, y = fitted(name, 200)
    lower, upper = model.predict_interval(x[:1000])
    assert abs(bias) < 3
    assert ((lower <= y[:1000]) & (y[:1000] <= upper)).mean() >= 0.84


@pytest.mark.parametrize("whole", [False, True])
def test_a_target_with_no_pile_up_is_predicted_beyond_its_range(whole):
    g = np.random.default_rng(0)
    x = g.uniform(0, 1, (500, 1))
    y = g.normal(20 + 70 * x[:, 0], 3)
    model = BayesianRegressor(effort="quick").fit(x, y.round() if whole else y)
    low, high = model.predict([[-0.2], [1.4]])
    assert low < y.min()
    assert high > max(y.max(), 100)


def test_each_of_several_targets_has_its_own_shape():
    g = np.random.default_rng(0)
    x = g.normal(size=(500, 1))
    y = np.c_[g.poisson(np.exp(x[:, 0] / 2)), g.normal(-50 * x[:, 0], 5)]
    model = BayesianRegressor(effort="quick").fit(x, y)
    p = model.predict_dist([[0.0]])
    assert ((p.mean[0] - p.mean.new_tensor([1, 0])).abs() < 0.3 * p.std[0]).all()
    np.testing.assert_allclose(p.std[0], [1, 5], rtol=0.25)
    counts, others = p.sample(100)[:, 0].T
    assert (counts == counts.round().abs()).all()
    assert (others != others.round()).all()


def test_a_curve_that_only_happens_to_stay_above_zero_has_no_bound():
    x = np.linspace(-3, 3, 60)[:, None]
    y = 10 - x[:, 0] ** 2 + np.random.default_rng(0).normal(0, 0.1, 60)
    assert BayesianRegressor(effort="quick").fit(x, y).predict([[6.0]]) < -3


def test_an_evenly_filled_grid_has_no_cap():
    x = np.repeat(np.arange(1.0, 11), 10)[:, None]
    assert BayesianRegressor(effort="quick").fit(x, 3 * x[:, 0] + 2).predict([[15.0]]) > 38


def test_two_rare_losses_count_in_the_mean():
    g = np.random.default_rng(0)
    x = g.normal(size=(300, 1))
    y = np.append(g.normal(100 + 10 * x[2:, 0], 2)[::-1], [-20_000, -17_300])[::-1]
    p = BayesianRegressor(effort="quick").fit(x, y).predict_dist([[-1.0], [1.0]])
    assert -150 < p.mean.mean() < 50
    np.testing.assert_allclose(p.quantile(0.5), [90, 110], atol=2)


def test_decimals_in_single_precision_stay_on_their_grid():
    g = np.random.default_rng(0)
    x = g.normal(size=(300, 1))
    y = (0.1 + 0.1 * g.poisson(3, 300) * (g.random(300) < 0.4)).round(1)
    p = BayesianRegressor(BRIEF, 6).fit(x, y.astype("f4")).predict_dist(x)
    assert p.log_prob(y).equal(p.log_prob(y.astype("f4")))
    assert p.log_prob(y).isfinite().all()
    assert (p.quantile(0.05) == 0.1).all()


@pytest.mark.parametrize("rows", [15, 25])
def test_a_few_skewed_amounts_keep_their_mean_and_sign(rows):
    g = np.random.default_rng(rows)
    x, y = g.normal(size=(rows, 1)), g.gamma(0.7, 100, rows)
    p = BayesianRegressor(effort="quick").fit(x, y).predict_dist(x)
    assert abs(p.mean.mean() - y.mean()) < 2 * y.std() / rows**0.5
    assert (p.interval(0.9)[0] >= 0).all()


def test_the_posteriors_functions_are_means_that_average_to_the_prediction():
    model, _, x, _ = fitted("claims", 200, method=BRIEF, hidden=6)
    drawn = model.posterior_.sample_functions(model.encode(x[:5]), 20)
    np.testing.assert_allclose(drawn.mean(0), model.predict(x[:5]), rtol=1e-5)
