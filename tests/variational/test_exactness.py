"""The variational methods, where the answer is known."""

import math

import pytest
import torch
from scipy import stats
from support import LinearProblem
from torch import nn

import dubiety
from dubiety import priors
from dubiety.methods import PBP, VI, AlphaDivergence, BayesByBackprop


@pytest.mark.parametrize("method", [VI("full"), VI("lowrank")], ids=["full", "lowrank"])
def test_a_correlated_normal_recovers_the_posterior_and_the_evidence(method):
    problem = LinearProblem()
    posterior = problem.fit(method)
    root, q = torch.linalg.cholesky(problem.precision), posterior.q
    assert ((q.mean - problem.mean) @ root).abs().max() < 0.01
    assert (root.T @ q.covariance @ root - torch.eye(4)).abs().max() < 0.02
    assert posterior.elbo == pytest.approx(problem.log_evidence, abs=0.005)
    assert (problem.whitened(posterior, 20_000).T.cov() - torch.eye(4)).abs().max() < 0.05
    exact = ((problem.design @ problem.covariance) * problem.design).sum(1).sqrt()
    torch.testing.assert_close(posterior.predict(problem.x).epistemic_std, exact, rtol=0.08, atol=0)


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (VI(), 0.08),
        (VI(estimator="analytic"), 0.002),
        pytest.param(VI(estimator="local"), 0.08, marks=pytest.mark.slow),
        pytest.param(BayesByBackprop(), 0.08, marks=pytest.mark.slow),
        pytest.param(AlphaDivergence(1e-4), 0.08, marks=pytest.mark.slow),
    ],
    ids=["weights", "analytic", "local", "bbb", "alpha"],
)
def test_a_diagonal_normal_finds_the_mean_field_optimum(method, tolerance):
    problem = LinearProblem()
    posterior, diagonal = problem.fit(method), problem.precision.diagonal()
    error = (posterior.q.mean - problem.mean) / problem.covariance.diagonal().sqrt()
    assert error.abs().max() < tolerance
    torch.testing.assert_close(posterior.q.scale, diagonal.rsqrt(), rtol=tolerance, atol=0)
    gap = float(diagonal.log().sum() - problem.precision.logdet()) / 2
    assert gap > 0.8
    assert posterior.elbo == pytest.approx(problem.log_evidence - gap, abs=0.15)
    prior = torch.distributions.Normal(0.0, 2.0)
    found = torch.distributions.Normal(posterior.q.mean, posterior.q.scale)
    divergence = float(torch.distributions.kl_divergence(found, prior).sum())
    bits = posterior.description_length
    assert bits["weights"] == pytest.approx(divergence / math.log(2))
    assert bits["weights"] + bits["data"] == pytest.approx(-posterior.elbo / math.log(2))


def test_alpha_widens_the_posterior_and_tends_to_vi():
    problem, short = LinearProblem(), {"epochs": 600, "samples": 8}
    plain = problem.fit(VI(**short)).q.scale
    zero, small, whole = (problem.fit(AlphaDivergence(a, **short)).q.scale for a in (0, 1e-5, 1))
    assert torch.equal(zero, plain)
    torch.testing.assert_close(small, plain, rtol=1e-2, atol=0)
    assert not torch.equal(small, plain)
    assert (whole / plain).log().mean() > 0.02


def test_temperature_scales_the_variance():
    problem = LinearProblem()
    posterior = problem.fit(VI(estimator="analytic", temperature=0.25, epochs=1500))
    expected = 4 * (problem.precision.diagonal() - 1 / 4) + 1 / 4
    torch.testing.assert_close(posterior.q.variance, 1 / expected, rtol=0.01, atol=0)
    assert "0.25" in posterior.notes["temperature"]


def test_gamma_factors_match_coordinate_ascent():
    """Variational linear regression, with both precisions learned."""
    x = torch.randn(30, 3, dtype=torch.float64)
    y = 40 * (x @ x.new_tensor([1.0, -0.5, 0.2]) + 0.7 * torch.randn(30))
    net, prior = nn.Linear(3, 1, bias=False).double(), priors.Hierarchical(ard=False)
    posterior = dubiety.fit(net, (x, y), "gaussian", method=VI("full"), prior=prior)

    units = posterior.predictor.units
    x, y, unit = units.inputs.inward(x), units.targets.inward(y), float(units.targets.scale)
    hyperpriors = [(1.0, 1 / 3), (1e-2, 1e-6 * float(y.var(correction=0)))]
    weight = noise = 1.0
    for _ in range(200):
        covariance = (noise * x.T @ x + weight * torch.eye(3)).inverse()
        mean = noise * covariance @ x.T @ y
        sums = [(3, mean @ mean + covariance.trace())]
        sums.append((30, (y - x @ mean).square().sum() + (x @ covariance @ x.T).trace()))
        factors = [
            (a + n / 2, b + float(s) / 2) for (a, b), (n, s) in zip(hyperpriors, sums, strict=True)
        ]
        weight, noise = (a / b for a, b in factors)
    elbo = stats.multivariate_normal(cov=covariance).entropy() - 30 * math.log(unit)
    for (a0, b0), (a, b), (n, _) in zip(hyperpriors, factors, sums, strict=True):
        elbo += a0 * math.log(b0) - a * math.log(b) + math.lgamma(a) - math.lgamma(a0)
        elbo -= n / 2 * math.log(2 * math.pi)

    torch.testing.assert_close(posterior.q.mean, mean, rtol=0, atol=0.005)
    torch.testing.assert_close(posterior.q.variance, covariance.diagonal(), rtol=0.05, atol=0)
    assert posterior.elbo == pytest.approx(elbo, abs=0.02)
    a, b = factors[1]
    found = posterior.predict(x[:1]).aleatoric_std.item()
    assert found == pytest.approx(unit * math.sqrt(b / (a - 1)), rel=0.015)


def test_the_bound_is_in_the_users_units():
    problem = LinearProblem()
    first, second = (
        dubiety.fit(problem.net, (problem.x, y), "gaussian", method=VI(epochs=50)).elbo
        for y in (problem.y, 1000 * problem.y + 1e6)
    )
    assert second == pytest.approx(first - 40 * math.log(1000), abs=1e-3)


def test_one_pass_of_pbp_is_exact_for_one_weight():
    x = torch.randn(25, 1, dtype=torch.float64)
    y = 2 * x + torch.randn_like(x)
    net, noise = nn.Linear(1, 1, bias=False).double(), dubiety.likelihoods.Gaussian(std=0.5)
    q = dubiety.fit(net, (x, y), noise, method=PBP(epochs=1), prior=priors.Normal(3.0)).q
    precision = float(x.square().sum()) / 0.25 + 1 / 9
    assert q.variance.item() == pytest.approx(1 / precision)
    # The random first mean acts as the prior's, and the data outweigh it.
    assert q.mean.item() == pytest.approx(float((x * y).sum()) / 0.25 / precision, abs=0.01)


@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_pbp_counts_a_row_by_the_temperature_and_not_by_the_passes(temperature):
    x = torch.randn(400, 1, dtype=torch.float64)
    y = 2 * x + torch.randn_like(x)
    net, noise = nn.Linear(1, 1, bias=False).double(), dubiety.likelihoods.Gaussian(std=1.0)
    method = PBP(temperature=temperature)
    q = dubiety.fit(net, (x, y), noise, method=method, prior=priors.Normal(0.1)).q
    precision = float(x.square().sum()) / temperature + 100
    assert q.variance.item() == pytest.approx(1 / precision, rel=0.1)
    assert q.mean.item() == pytest.approx(float((x * y).sum()) / temperature / precision, abs=0.06)
