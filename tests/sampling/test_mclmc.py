import pytest
import torch
from support import BRIEF, LinearProblem, mlp, sine

import dubiety
from dubiety import likelihoods, metrics
from dubiety.methods import MCLMC


@pytest.mark.parametrize(
    ("method", "margin"),
    [("mclmc", 0.12), pytest.param(MCLMC(chains=16, draws=2000), 0.03, marks=pytest.mark.slow)],
    ids=["default", "long"],
)
def test_recovers_correlated_linear_regression(method, margin):
    problem = LinearProblem()
    posterior = problem.fit(method)
    z = problem.whitened(posterior, 32_000)
    assert z.dtype == torch.float64
    assert z.mean(0).abs().max() < margin
    assert (z.T.cov() - torch.eye(4)).abs().max() < margin
    exact = (problem.design @ problem.covariance * problem.design).sum(1).sqrt()
    torch.testing.assert_close(
        posterior.predict(problem.x).epistemic_std, exact, rtol=margin, atol=0
    )


def test_learns_noise_that_depends_on_the_input():
    x = torch.linspace(-1, 1, 600)[:, None]
    noise = 0.1 * (1.5 * x[:, 0]).exp()
    data = (x, x[:, 0] + noise * torch.randn(600))
    posterior = dubiety.fit(mlp(1, 12, 2), data, "heteroscedastic", effort="quick")
    assert (posterior.predict(x).aleatoric_std / noise).log().abs().mean() < 0.12


def test_heavy_tails_ignore_outliers():
    (x, y), (x_new, y_new) = sine(300), sine(500, noise=0, seed=1)
    y[::15] += 10
    robust, plain = (
        metrics.rmse(dubiety.fit(mlp(1, 12, 1), (x, y), name, effort="quick").predict(x_new), y_new)
        for name in ("student_t", "gaussian")
    )
    assert robust < 0.05 < 0.3 < plain


def test_learns_each_outputs_noise_or_a_shared_one():
    x = torch.randn(400, 2)
    data = (x, x * torch.tensor([1, 30]) + torch.randn(400, 2) * torch.tensor([0.5, 2.0]))
    for per_output, expected in [(True, [0.5, 2.0]), (False, [2.125**0.5] * 2)]:
        likelihood = likelihoods.Gaussian(per_output=per_output)
        p = dubiety.fit(torch.nn.Linear(2, 2), data, likelihood, effort="quick").predict(x)
        assert p.aleatoric_std[0].tolist() == pytest.approx(expected, rel=0.1)


def test_fixed_noise_is_in_the_users_units():
    x, y = sine(50)
    posterior = dubiety.fit(mlp(1, 5, 1), (x, 100 * y), likelihoods.Gaussian(std=7), effort="quick")
    torch.testing.assert_close(posterior.predict(x).aleatoric_std, torch.full((50,), 7.0))


def test_counts_and_several_labels():
    x = torch.randn(600, 2)
    rate, chance = (2 + x[:, 0]).exp(), (2 * x).sigmoid()
    p = dubiety.fit(mlp(2, 8, 1), (x, torch.poisson(rate)), "poisson", effort="quick").predict(x)
    assert (p.mean / rate).log().abs().mean() < 0.08
    p = dubiety.fit(mlp(2, 8, 2), (x, chance.bernoulli()), "bernoulli", effort="quick").predict(x)
    assert (p.probs - chance).abs().mean() < 0.05


def test_the_summary_claims_no_warm_start_for_trained_weights():
    posterior = dubiety.fit(mlp(1, 3, 1), sine(20), "gaussian", method=BRIEF, pretrained=True)
    assert posterior.notes["warm start"] == "the weights given"


def test_leave_one_out_narrows_a_classifier_of_clean_labels():
    x = torch.randn(1100, 8)
    y = x[:, :5].argmax(1)
    net = mlp(8, 30, 30, 5, activation=torch.nn.ReLU)
    posterior = dubiety.fit(net, (x[:100], y[:100]), "categorical", effort="quick")
    narrowed, raw = (
        metrics.log_likelihood(p.predict(x[100:]), y[100:])
        for p in (posterior, posterior.with_calibration())
    )
    assert narrowed > raw + 0.02
    assert "spread times 0." in posterior.summary()


@pytest.mark.parametrize(
    "stated",
    [
        {"likelihood": likelihoods.Gaussian(noise_prior=torch.distributions.HalfCauchy(1.0))},
        {"prior": dubiety.priors.Normal(1.0)},
        {"method": MCLMC(calibrate=False)},
    ],
    ids=["noise_prior", "prior", "option"],
)
def test_a_stated_model_is_not_corrected(stated):
    options = {"likelihood": "gaussian", "effort": "quick"} | stated
    assert "calibration" not in dubiety.fit(mlp(1, 4, 1), sine(30), **options).notes
