"""Laplace under any likelihood, and with weights on the rows."""

from dataclasses import dataclass, replace

import pytest
import torch
from support import LinearProblem, mlp
from torch import distributions, nn

import dubiety
from dubiety import likelihoods, metrics, priors
from dubiety.laplace.fisher import Fisher
from dubiety.methods import Laplace


def kish(weight):
    return weight * weight.sum() / weight.square().sum()


@pytest.mark.parametrize("structure", ["full", "kronecker"])
def test_weighted_linear_regression_equals_the_closed_form(structure):
    problem, given = LinearProblem(), torch.rand(40).double() ** 2
    posterior = problem.fit(Laplace(structure=structure, epochs=20), sample_weight=1000 * given)
    weight, design = kish(given), problem.design
    precision = design.T * weight @ design / 0.25 + torch.eye(4) / 4
    mean = precision.inverse() @ (design.T * weight) @ problem.y / 0.25
    fit = weight @ distributions.Normal(design @ mean, 0.5).log_prob(problem.y)
    evidence = fit - (mean.square().sum() / 4 + (4 * precision).logdet()) / 2
    torch.testing.assert_close(posterior.predict(problem.x).mean, design @ mean)
    torch.testing.assert_close(
        posterior.covariance(problem.x), design @ precision.inverse() @ design.T
    )
    assert posterior.log_evidence == pytest.approx(float(evidence), abs=1e-5)


def test_the_noise_is_that_of_the_weighted_rows():
    x, heavy = torch.randn(400, 2).double(), torch.arange(400) < 200
    y = 100 * (x[:, 0] + torch.randn(400) * torch.where(heavy, 0.3, 1.5))
    given, net = torch.where(heavy, 20.0, 1.0).double(), nn.Linear(2, 1).double()
    posterior = dubiety.fit(net, (x, y), "gaussian", method=Laplace(epochs=30), sample_weight=given)
    p, weight = posterior.predict(x), kish(given)
    variance = weight @ (y - p.mean) ** 2 / (weight.sum() - posterior.effective_parameters)
    assert float(p.aleatoric_std[0]) ** 2 == pytest.approx(float(variance), rel=2e-3)
    fit = weight @ distributions.Normal(p.mean, p.aleatoric_std).log_prob(y)
    assert posterior.data_fit == pytest.approx(float(fit), rel=1e-6)


@dataclass(frozen=True)
class Doubled(likelihoods.Gaussian):
    def given(self, f, h):
        family = super().given(f, h)
        return replace(family, scale=2 * family.scale)


@pytest.mark.parametrize("structure", ["full", "kronecker"])
@pytest.mark.parametrize(
    "likelihood",
    [Doubled(std=0.25), lambda f: distributions.Normal(f[:, 0], 0.5)],
    ids=["subclass", "function"],
)
def test_normal_noise_of_ones_own_equals_the_closed_form(likelihood, structure):
    problem = LinearProblem()
    problem.likelihood = likelihood
    posterior = problem.fit(Laplace(structure=structure, epochs=20))
    p, design = posterior.predict(problem.x), problem.design
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=1e-4)
    torch.testing.assert_close(p.mean, design @ problem.mean)
    torch.testing.assert_close(p.std**2, (design @ problem.covariance * design).sum(1) + 0.25)


def test_coupled_outputs_of_ones_own_have_the_built_in_curvature():
    net, x, y = mlp(2, 3, 3).double(), torch.randn(30, 2).double(), torch.arange(30) % 3
    for structure in ("full", "kronecker", "diagonal"):
        options = {"method": Laplace(structure=structure, narrow=False), "prior": priors.Normal()}
        own, built_in = (
            dubiety.fit(net, (x, y), likelihood, pretrained=True, **options)
            for likelihood in (lambda f: distributions.Categorical(logits=f), "categorical")
        )
        torch.testing.assert_close(own.covariance(x), built_in.covariance(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("outputs", [1, 70])
def test_a_density_with_a_kink_has_its_fisher_information(outputs):
    f, y = torch.randn(2, 9, outputs).double()
    y[0] = f[0] + 1e-9
    own = likelihoods.Custom(lambda f: distributions.Laplace(f, 0.5), (outputs,), (outputs,))
    found = Fisher.of(own, f, y, f.new_zeros(0)).diagonal
    if outputs > 1:
        found = found[1:]  # steps along many outputs at once cross some kink either way
    torch.testing.assert_close(found, torch.full_like(found, 4))


def test_exposure_multiplies_the_information_of_a_count():
    f, exposure = torch.randn(9, 1).double(), 100 * torch.rand(9, 1).double()
    y = torch.cat([torch.ones_like(f), exposure.log()], 1)
    found = Fisher.of(likelihoods.Poisson(), f, y, f.new_zeros(0)).diagonal
    torch.testing.assert_close(found, exposure * f.exp(), rtol=1e-5, atol=0)


def gamma(f):
    return distributions.Gamma(f[:, 1].exp(), (f[:, 1] - f[:, 0]).exp())


def ordinal(f):
    below = (torch.tensor([-torch.inf, -1, 1, torch.inf]) - 2 * f[:, None]).sigmoid()
    return distributions.Categorical(below.diff())


@pytest.mark.parametrize(
    ("likelihood", "outputs", "truth"),
    [
        ("negative_binomial", 1, lambda f: distributions.NegativeBinomial(2.0, logits=f)),
        ("negative_binomial", 1, lambda f: distributions.Poisson(f.exp())),
        ("ordinal", 1, ordinal),
        (gamma, 2, lambda f: gamma(torch.stack([f, 1 + f / 3], 1))),
    ],
    ids=["negative binomial", "poisson", "ordinal", "gamma"],
)
def test_an_open_likelihood_comes_close_to_the_truth(likelihood, outputs, truth):
    x = 6 * torch.rand(2400, 1) - 3
    truth = truth(2 * x[:, 0].sin())
    y, method = truth.sample(), Laplace(epochs=150)
    p = dubiety.fit(mlp(1, 8, outputs), (x[:400], y[:400]), likelihood, method=method).predict(
        x[400:]
    )
    assert metrics.log_likelihood(p, y[400:]) > truth.log_prob(y)[400:].mean() - 0.05
