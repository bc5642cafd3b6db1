"""The variational methods under row weights, and under likelihoods that they know nothing of."""

import math

import pytest
import torch
from support import LinearProblem, mlp, sine
from torch import nn

import dubiety
from dubiety import DubietyError, likelihoods
from dubiety.methods import IVON, VI, AlphaDivergence, BayesByBackprop, Dropout
from dubiety.runtime import budget


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [(VI("full"), 0.02), (VI(estimator="analytic", batch_size=20, epochs=750), 0.03)],
    ids=["full", "analytic"],
)
def test_row_weights_give_the_weighted_posterior(method, tolerance):
    problem, relative = LinearProblem(), torch.linspace(0.05, 1, 40).double().square()
    weight = relative * relative.sum() / relative.square().sum()
    design, y = problem.design, problem.y
    precision = design.T * weight @ design / 0.25 + torch.eye(4) / 4
    pull = design.T * weight @ y / 0.25
    mean = torch.linalg.solve(precision, pull)
    posterior = problem.fit(method, sample_weight=relative)
    assert ((posterior.q.mean - mean) / precision.inverse().diagonal().sqrt()).abs().max() < 0.1
    if method.covariance == "diagonal":
        expected = 1 / precision.diagonal()
    else:
        expected = precision.inverse().diagonal()
        fit = weight @ (y.square() / 0.25 + math.log(2 * math.pi * 0.25)) - pull @ mean
        evidence = -float(fit + (4 * precision).logdet()) / 2
        assert posterior.elbo == pytest.approx(evidence, abs=0.01)
    torch.testing.assert_close(posterior.q.variance, expected, rtol=tolerance, atol=0)


def test_the_gamma_factor_learns_the_noise_of_the_rows_that_count():
    x, heavy = torch.randn(400, 1), torch.arange(400) < 200
    errors = torch.randn(400) * torch.where(heavy, 0.1, 1.0)
    weight = torch.where(heavy, 1.0, 1e-3)
    options = {"method": VI("full", epochs=400), "sample_weight": weight}
    posterior = dubiety.fit(nn.Linear(1, 1), (x, x[:, 0] + errors), "gaussian", **options)
    expected = float((weight @ errors.square() / weight.sum()).sqrt())
    assert posterior.predict(x[:1]).aleatoric_std.item() == pytest.approx(expected, rel=0.04)


class Shifted(likelihoods.Gaussian):
    def given(self, f, h):
        return super().given(f + 3, h)


@pytest.mark.parametrize(
    "method",
    [
        VI(epochs=300),
        VI("full", epochs=300),
        *(
            pytest.param(kind(epochs=300), marks=pytest.mark.slow)
            for kind in (BayesByBackprop, AlphaDivergence, Dropout, IVON)
        ),
    ],
    ids=["vi", "full", "bbb", "alpha", "dropout", "ivon"],
)
@pytest.mark.parametrize(
    "likelihood",
    [Shifted(), "negative_binomial", lambda f: torch.distributions.Poisson(f[..., 0].exp())],
    ids=["subclass", "negative_binomial", "function"],
)
def test_any_likelihood_is_fitted(method, likelihood):
    x = 2 * torch.rand(200, 1) - 1
    rate = (1.5 + 0.5 * x[:, 0]).exp()
    posterior = dubiety.fit(mlp(1, 4, 1), (x, torch.poisson(rate)), likelihood, method=method)
    assert (posterior.predict(x).mean - rate).abs().mean() < 0.5


@pytest.mark.parametrize("method", ["pbp", VI(estimator="analytic")], ids=["pbp", "analytic"])
def test_closed_forms_refuse_a_subclass(method):
    with pytest.raises(DubietyError, match="gaussian likelihood"):
        dubiety.fit(nn.Linear(1, 1), sine(20), Shifted(), method=method)


@pytest.mark.parametrize("method", [VI(epochs=5), Dropout(epochs=5)], ids=["vi", "dropout"])
def test_predictions_do_not_depend_on_the_memory_budget(method, monkeypatch):
    x, y = sine(20)
    posterior = dubiety.fit(mlp(1, 20, 1), (x, y), "gaussian", method=method)
    before = posterior.predict(x).std
    monkeypatch.setattr(budget, "BLOCK_BYTES", 4096)
    torch.testing.assert_close(posterior.predict(x).std, before)
