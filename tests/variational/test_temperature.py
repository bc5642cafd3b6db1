"""The choice of a temperature, and IVON."""

import pytest
import torch
from support import LinearProblem, mlp, sine
from torch import nn

import dubiety
from dubiety import metrics
from dubiety.methods import IVON, PBP, VI, AlphaDivergence, BayesByBackprop, Dropout
from dubiety.runtime import randomness
from dubiety.runtime.fast_normals import NormalPool
from dubiety.variational.annealing import CollapseWarning
from dubiety.variational.ivon import Newton


def wiggle(rows):
    x = 6 * torch.rand(rows, 1) - 3
    curve = (3 * x[:, 0]).sin() + 0.3 * x[:, 0]
    return x, curve + 0.1 * torch.randn(rows), curve


@pytest.mark.parametrize(
    "method",
    [
        VI,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (BayesByBackprop, AlphaDivergence, Dropout, PBP, IVON)
        ),
    ],
)
def test_defaults_follow_a_curve_with_several_bends(method):
    (x, y, _), (x_new, y_new, curve) = wiggle(300), wiggle(2000)
    net = mlp(1, 64, 64, 1, activation=nn.ReLU)
    posterior = dubiety.fit(net, (x, y), "gaussian", method=method())
    p = posterior.predict(x_new)
    assert metrics.rmse(p, curve) < 0.06
    assert 0.85 < metrics.coverage(p, y_new) < 0.96
    assert "chosen on 60 held-out rows" in posterior.summary()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_one_narrow_layer_finds_every_bend(seed):
    (x, y, _), (x_new, _, curve) = wiggle(300), wiggle(1000)
    net = mlp(1, 50, 1, activation=nn.ReLU)
    p = dubiety.fit(net, (x, y), "gaussian", method="vi", seed=seed).predict(x_new)
    assert metrics.rmse(p, curve) < 0.08


def test_pbp_leaves_the_data_at_about_their_slope():
    x = 6 * torch.rand(200, 1)
    y = (2.5 * x).sin() + 0.3 * torch.randn(200, 1)
    net = mlp(1, 50, 1, activation=nn.ReLU)
    posterior = dubiety.fit(net, (x, y), "gaussian", method=PBP(temperature=0.25))
    p = posterior.predict([[-2.0], [3.0], [8.0]])
    assert p.mean.abs().max() < 1 + 2 * 2.5
    assert p.epistemic_std[::2].min() > 2 * p.epistemic_std[1]


def test_validation_rows_choose_the_temperature():
    options = {"method": VI(epochs=200), "validation": sine(33, seed=1)}
    posterior = dubiety.fit(mlp(1, 8, 1), sine(50), "gaussian", **options)
    assert "chosen on 33 validation rows" in posterior.notes["temperature"]


def test_a_temperature_that_collapses_the_fit_is_reported():
    data, net = wiggle(200)[:2], mlp(1, 30, 30, 1, activation=nn.ReLU)
    with pytest.warns(CollapseWarning, match="temperature=20 "):
        hot = dubiety.fit(net, data, "gaussian", method=VI(temperature=20, epochs=1500))
    assert "collapsed" in hot.summary()
    mild = dubiety.fit(net, data, "gaussian", method=VI(temperature=0.1, epochs=1500))
    assert "collapsed" not in mild.summary()
    assert mild.notes["temperature"] == "0.1, as asked"


@pytest.mark.parametrize(
    "name", ["vi", *(pytest.param(n, marks=pytest.mark.slow) for n in ("dropout", "pbp"))]
)
def test_a_network_that_can_interpolate_its_rows_still_finds_noise(name):
    x = 6 * torch.rand(1040, 4) - 3
    y = x[:, 0].sin() + x[:, 1] / 2 + 0.2 * torch.randn(1040)
    net = mlp(4, 30, 30, 1, activation=nn.ReLU)
    p = dubiety.fit(net, (x[:40], y[:40]), "gaussian", method=name).predict(x[40:])
    assert metrics.rmse(p, y[40:]) < 0.7 * y.std()
    assert metrics.coverage(p, y[40:]) > 0.7


@pytest.mark.slow
def test_a_fit_that_overfits_at_every_usual_temperature_goes_warmer():
    x = torch.randn(1300, 10)
    y = x[:, 0] + x[:, 1].tanh() + torch.randn(1300)
    net = mlp(10, 50, 2, activation=nn.ReLU)
    posterior = dubiety.fit(net, (x[:300], y[:300]), "heteroscedastic", method="dropout")
    assert float(posterior.notes["temperature"].split(",")[0]) > 1
    assert metrics.rmse(posterior.predict(x[300:]), y[300:]) < 1.15


def test_pbp_drops_a_warm_start_that_overfits():
    x = torch.randn(1300, 30)
    y = x[:, 0] + torch.randn(1300)
    net = mlp(30, 50, 1, activation=nn.ReLU)
    p = dubiety.fit(net, (x[:300], y[:300]), "gaussian", method="pbp").predict(x[300:])
    assert metrics.rmse(p, y[300:]) < 1.15
    assert 0.85 < metrics.coverage(p, y[300:]) < 0.96


def test_a_fit_that_has_converged_stops():
    x = torch.randn(200, 2)
    data = (x, x[:, 0] + torch.randn(200))
    default, fixed = (
        dubiety.fit(mlp(2, 2, 1), data, "gaussian", method=method).notes["training"]
        for method in (VI(), VI(epochs=1000))
    )
    assert int(default.split()[0].replace(",", "")) < 4000
    assert fixed.startswith("1,000 steps")


def test_ivon_finds_the_mean_field_optimum():
    problem = LinearProblem()
    q = problem.fit("ivon").q
    assert ((q.mean - problem.mean) / problem.covariance.diagonal().sqrt()).abs().max() < 0.15
    torch.testing.assert_close(q.scale, problem.precision.diagonal().rsqrt(), rtol=0.08, atol=0)


def test_a_newton_step_is_that_of_the_paper():
    """In the paper's terms, with a mean loss whose gradient at the draw is `g`."""
    ess, decay, beta = 50.0, 0.1, 0.99
    h, g, mean = torch.rand(3, 6, dtype=torch.float64) + 0.5
    noise, position = NormalPool(mean, randomness.seeded(0)), mean[None].clone()
    rule = Newton(ess * (h + decay), torch.full_like(h, 0.01), [6], 1 - beta, noise)
    offset = rule.draw(position)[0] - mean
    rule.update(position, -ess * g[None], 1, 1.0)
    estimate = g * offset * ess * (h + decay) - decay  # `g` includes the decay's gradient
    h = beta * h + (1 - beta) * estimate + (1 - beta) ** 2 / 2 * (h - estimate) ** 2 / (h + decay)
    torch.testing.assert_close(rule.precision, ess * (h + decay))
    direction = -g / (h + decay)
    expected = 0.01 * direction / direction.square().mean().sqrt()
    torch.testing.assert_close(position[0] - mean, expected)
