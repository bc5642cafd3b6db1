import numpy as np
import pytest
import torch

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, DubietyError, metrics
from dubiety.analysis import active_learning


def brief(kind=BayesianRegressor):
    return kind(effort="quick", hidden=(16, 16))


@pytest.fixture(scope="module")
def hill():
    """Fitted to either side of a peak at 0."""
    x = np.concatenate([np.linspace(-3, -1, 30), np.linspace(1, 3, 30)])[:, None]
    model = brief().set_params(likelihood="student_t")  # unbounded, so the far rows are in doubt
    return model.fit(x, 10 - x[:, 0] ** 2 + np.random.default_rng(0).normal(0, 0.1, 60))


def test_each_gain_is_the_fall_in_variance_of_an_exact_gaussian_update():
    signals = torch.randn(12, 2, 5).double()
    criterion, flat = active_learning._Information(signals.clone()), signals.flatten(0, 1)
    doubt = criterion.doubt.clone()
    for row in (3, 7):
        criterion.take(row)

    def left(measured):
        return (doubt @ (torch.eye(5) + measured.T @ measured).inverse()).trace()

    taken = signals[[3, 7]].flatten(0, 1)
    falls = torch.stack([left(taken) - left(torch.cat([taken, s[None]])) for s in flat])
    torch.testing.assert_close(criterion.gains(), falls.reshape(12, 2).sum(1))


def test_it_asks_where_nothing_is_known_and_not_twice(hill):
    pool = np.array([-2, 0, 0, 1e-4, 2, 6, 6.0001, -6, 2.5])[:, None]
    for model, rows in ((hill, pool), (hill.posterior_, hill.encode(pool))):
        assert sorted(pool[dubiety.suggest(model, rows, 3), 0].round()) == [-6, 0, 6]
    assert sorted(dubiety.suggest(hill, pool, 9)) == list(range(9))


def test_expected_improvement(hill):
    pool = np.linspace(-3.2, 3.2, 65)[:, None]
    assert abs(pool[dubiety.suggest(hill, pool, 1, goal="maximize")]) < 0.8
    assert abs(pool[dubiety.suggest(hill, pool, 1, goal="minimize")]) > 3
    assert abs(pool[dubiety.suggest(hill, pool, 1, goal="maximize", best=1e6)]) < 0.8


def test_a_classifier_asks_at_its_boundary():
    x = np.concatenate([np.linspace(-3, -1, 30), np.linspace(1, 3, 30)])[:, None]
    model, pool = brief(BayesianClassifier).fit(x, x[:, 0] > 0), np.linspace(-3, 3, 31)[:, None]
    assert abs(pool[dubiety.suggest(model, pool, 1)]) < 0.9
    with pytest.raises(DubietyError, match="single numeric target"):
        dubiety.suggest(model, pool, 1, goal="maximize")


@pytest.mark.parametrize("method", ["laplace", "mclmc"])
@pytest.mark.parametrize(
    "likelihood", ["negative_binomial", lambda f: torch.distributions.Poisson((-f[..., 0]).exp())]
)
def test_improvement_is_in_the_mean_whatever_the_outputs_stand_for(likelihood, method):
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 60)[:, None]
    y, pool = torch.poisson((1 + x[:, 0]).exp()), torch.tensor([[-1.5], [0.0], [1.5]])
    posterior = dubiety.fit(
        torch.nn.Linear(1, 1), (x, y), likelihood, method=method, effort="quick"
    )
    assert dubiety.suggest(posterior, pool, 1, goal="maximize", best=8).tolist() == [2]
    assert dubiety.suggest(posterior, pool, 1, goal="minimize", best=2).tolist() == [0]
    assert dubiety.suggest(posterior, pool, 1).tolist() == [2]


def test_refusals(hill):
    pool = np.zeros((3, 1))
    with pytest.raises(DubietyError, match="the pool has 3"):
        dubiety.suggest(hill, pool, 4)
    with pytest.raises(DubietyError, match="needs `best`"):
        dubiety.suggest(hill.posterior_, hill.encode(pool), 1, goal="maximize")
    with pytest.raises(DubietyError, match="no doubt"):
        dubiety.suggest(BayesianRegressor("map", 2, "quick").fit(pool, [1, 2, 3]), pool, 1)


@pytest.mark.slow
def test_suggested_rows_lower_the_error_faster_than_random_ones():
    ratios = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1500, 3))
        y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.05 * rng.normal(size=1500)
        known, random = np.arange(20), np.arange(80)
        for _ in range(3):
            model = BayesianRegressor(effort="quick").fit(x[known], y[known])
            pool = np.setdiff1d(np.arange(500), known)
            known = np.append(known, pool[dubiety.suggest(model, x[pool], 20)])
        fits = [BayesianRegressor(effort="quick").fit(x[rows], y[rows]) for rows in (known, random)]
        ours, theirs = (metrics.rmse(fit.predict_dist(x[500:]), y[500:]) for fit in fits)
        ratios.append(ours / theirs)
    assert np.mean(ratios) < 0.85
