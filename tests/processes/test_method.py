from functools import partial

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import PairwiseKernel
from support import LinearProblem, mlp, sine
from torch import nn

import dubiety
from dubiety import likelihoods, metrics, priors
from dubiety.methods import NNGP
from dubiety.processes import method


class Erf(nn.Module):
    def forward(self, x):
        return torch.erf(x)


def stated(net, x, y, method="nngp", std=0.7):
    noise, prior = likelihoods.Gaussian(std=0.2), priors.Normal(std)
    return dubiety.fit(net.double(), (x, y), noise, prior=prior, method=method)


def test_without_hidden_layers_it_is_linear_regression():
    problem = LinearProblem()
    posterior = problem.fit("nngp")
    p, design = posterior.predict(problem.x), problem.design
    torch.testing.assert_close(p.mean, design @ problem.mean)
    exact = (design @ problem.covariance * design).sum(1).sqrt()
    torch.testing.assert_close(p.epistemic_std, exact, rtol=1e-5, atol=0)
    assert posterior.log_evidence == pytest.approx(problem.log_evidence)


def test_equals_scikit_learns_process_with_the_arc_cosine_kernel():
    def arc_cosine(a, b, gamma):
        aa, ab, bb = (0.49 * (1 + u @ v) for u, v in ((a, a), (a, b), (b, b)))
        for _ in range(2):
            angle = np.arccos(min(1, ab / np.sqrt(aa * bb)))
            ab = np.sqrt(aa * bb) * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / 2 / np.pi
            aa, ab, bb = (0.49 * (1 + 5 * k) for k in (aa / 2, ab, bb / 2))
        return ab

    x, new = torch.randn(25, 3).double(), 2 * torch.randn(10, 3).double()
    y = x.sin().sum(1)
    reference = GaussianProcessRegressor(
        PairwiseKernel(metric=arc_cosine), alpha=0.04, optimizer=None
    )
    mean, std = reference.fit(x.numpy(), y.numpy()).predict(new.numpy(), return_std=True)
    posterior = stated(mlp(3, 5, 5, 1, activation=nn.ReLU), x, y)
    p = posterior.predict(new)
    np.testing.assert_allclose([p.mean, p.epistemic_std], [mean, std], rtol=1e-6)
    assert posterior.log_evidence == pytest.approx(reference.log_marginal_likelihood_value_)


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU, Erf, nn.Tanh, partial(nn.LeakyReLU, 0.4)],
    ids=["relu", "erf", "tanh", "leaky"],
)
def test_finite_networks_converge_to_the_kernel(activation):
    """Given its hidden weights, a network's prior covariance is known exactly."""
    x, errors = torch.randn(6, 2).double(), []
    for width in (8, 256):
        std, net = (2 / width) ** 0.5, mlp(2, width, width, 1, activation=activation)
        kernel, misses = stated(net, x / std, x[:, 0], std=std).kernel(x / std), []
        for _ in range(150):
            for parameter in net.parameters():
                nn.init.normal_(parameter, std=std)
            hidden = net[:-1](x / std).detach()
            misses.append((std**2 * (1 + hidden @ hidden.T) - kernel) / kernel.norm())
        errors.append(torch.stack(misses).square().sum((1, 2)).mean().sqrt())
    assert errors[1] < min(0.3, errors[0] / 4)
    assert torch.stack(misses).mean(0).norm() < 0.05


def test_the_evidence_finds_each_noise_and_the_inputs_that_matter():
    x = torch.randn(150, 3)
    y = torch.stack([x[:, 0].sin(), 100 * x[:, 0].tanh()], 1) + torch.randn(150, 2) * torch.tensor(
        [0.05, 30]
    )
    posterior = dubiety.fit(mlp(3, 4, 2, activation=Erf), (x, y), "gaussian", method="nngp")
    assert posterior.predict(x).aleatoric_std[0].tolist() == pytest.approx([0.05, 30], rel=0.15)
    assert posterior.variances.inputs[0] > 50 * posterior.variances.inputs[1:].max()


def test_the_evidence_is_in_the_users_units():
    (x, y), net = sine(40), mlp(1, 4, 1, activation=nn.ReLU).double()
    a, b = (
        dubiety.fit(net, (x, t), "gaussian", method="nngp") for t in (y, 1000 * y.double() + 1e6)
    )
    assert a.log_evidence - b.log_evidence == pytest.approx(40 * np.log(1000), abs=1e-3)


def test_inducing_points_approach_the_exact_answer_from_below():
    (x, y), new, net = sine(200), sine(9, seed=1)[0], mlp(1, 4, 1, activation=Erf)
    exact, few, many = (stated(net, x, y, NNGP(inducing=m), 2.0) for m in (None, 5, 200))
    assert few.elbo < many.elbo - 1
    assert many.elbo == pytest.approx(exact.log_evidence, abs=0.01)
    a, b = exact.predict(new), many.predict(new)
    torch.testing.assert_close((a.mean, a.std), (b.mean, b.std), rtol=0, atol=1e-4)


def test_inducing_points_take_over_on_many_rows(monkeypatch):
    monkeypatch.setattr(method, "EXACT_ROWS", 100)
    (x, y), (x_new, y_new) = sine(3000), sine(500, seed=1)
    posterior = dubiety.fit(mlp(1, 4, 1), (x, y), "gaussian", method=NNGP(tuning_rows=100))
    assert "inducing points" in posterior.summary()
    assert metrics.log_likelihood(posterior.predict(x_new), y_new) > 0.8


@pytest.mark.parametrize("inducing", [None, 12])
def test_functions_follow_the_predictive_and_not_the_rows_asked_for(inducing):
    net, new = mlp(1, 4, 1, activation=nn.ReLU), torch.tensor([[0.0], [2.0], [6.0]])
    posterior = stated(net, *sine(30), NNGP(inducing=inducing))
    f, p = posterior.sample_functions(new, 2000), posterior.predict(new)
    assert ((f.mean(0) - p.mean) / p.epistemic_std).abs().max() < 0.1
    torch.testing.assert_close(f.std(0), p.epistemic_std, rtol=0.08, atol=0)
    torch.testing.assert_close(posterior.sample_functions(new[1:], 2000), f[:, 1:])
    with pytest.raises(dubiety.DubietyError, match="no weights"):
        posterior.sample_weights(1)


@pytest.mark.parametrize("inducing", [None, 30])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_class_probabilities_are_close_to_the_truth(likelihood, inducing):
    x = torch.randn(900, 3)
    truth = (2 * x).softmax(1) if likelihood == "categorical" else (2 * x).sigmoid()
    y = truth.multinomial(1)[:, 0] if likelihood == "categorical" else truth.bernoulli()
    net, method = mlp(3, 4, 3, activation=Erf), NNGP(inducing=inducing, tuning_rows=200)
    posterior = dubiety.fit(net, (x[:400], y[:400]), likelihood, method=method)
    assert (posterior.predict(x[400:]).probs - truth[400:]).abs().mean() < 0.06


def test_duplicate_rows_without_noise():
    x = torch.linspace(0, 1, 10).repeat(6)[:, None]
    p = dubiety.fit(mlp(1, 4, 1), (x, 3 * x), "gaussian", method="nngp").predict(x)
    assert (p.mean - 3 * x).abs().max() < 1e-3
    assert 0 < p.std.min() <= p.std.max() < 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.Linear(4, 1))}, "LayerNorm"),
        ({"likelihood": "student_t"}, "not student_t"),
        ({"prior": priors.Cauchy()}, "priors.Normal"),
        ({"pretrained": True}, "pretrained"),
        ({"data": sine(40_000), "method": NNGP(inducing=40_000)}, "fewer inducing"),
    ],
)
def test_refuses_what_has_no_such_limit_or_cannot_fit(options, cause):
    usual = {"model": mlp(1, 4, 1), "data": sine(20), "likelihood": "gaussian", "method": "nngp"}
    with pytest.raises(dubiety.DubietyError, match=cause):
        dubiety.fit(**usual | options)
