"""The pieces of the variational methods, each against a plain version of itself."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from support import mlp, model_of, sine
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.checkpoint import checkpoint

from dubiety import likelihoods, priors
from dubiety.model.likelihoods.base import differentiate
from dubiety.model.priors.base import NormalDensity
from dubiety.network import Layout, Network
from dubiety.network.compiled.moments import Moments
from dubiety.network.local_reparameterisation import Local
from dubiety.runtime import randomness
from dubiety.runtime.fast_normals import NormalPool
from dubiety.variational import concrete, covariances, filtering
from dubiety.variational.gradients import Analytic, Graves, LocallySampled, Sampled
from dubiety.variational.normal import VariationalNormal
from dubiety.variational.objectives import Tempered, Tilted


def flat_model(net):
    return model_of(net.double(), *sine(24), prior=priors.Flat())


@pytest.mark.parametrize("kind", ["diagonal", "lowrank", "full"])
def test_a_normal_agrees_with_its_dense_form(kind):
    square = torch.randn(5, 5, dtype=torch.float64)
    factor = {"lowrank": square[:, :2], "full": square.tril(-1) + torch.eye(5)}.get(kind)
    q = VariationalNormal(square[0], square[1].exp(), factor, kind == "full")
    dense, noise = MultivariateNormal(q.mean, q.covariance), torch.randn(7, q.sources).double()
    torch.testing.assert_close(q.log_prob_at(noise), dense.log_prob(q.at(noise)))
    torch.testing.assert_close(q.variance, dense.variance)
    torch.testing.assert_close(q.first(3).covariance, q.covariance[:3, :3])
    root = q.at(torch.eye(q.sources).double()) - q.mean
    torch.testing.assert_close(root.T @ root, q.covariance)
    assert q.entropy == pytest.approx(float(dense.entropy()))


def test_pooled_noise_is_standard_and_independent_between_steps():
    noise = NormalPool(torch.zeros(1), randomness.seeded(0))
    draws = torch.stack([noise(4) for _ in range(4000)])
    neighbours = torch.cat([draws[1:], draws[:-1]], 1)
    assert (neighbours.T.cov() - torch.eye(8)).abs().max() < 0.08
    assert stats.kstest(draws[:, 0], "norm").pvalue > 0.01


def test_propagated_moments_match_monte_carlo():
    x = torch.randn(6, 3, dtype=torch.float64)
    network = Network(mlp(3, 10, 2, activation=nn.ReLU).double(), x)
    q = VariationalNormal(2 * network.weights, 0.1 + 0.4 * torch.rand_like(network.weights))
    moments = Moments(network, "test")
    mean, variance = moments.forward(moments.weights(q.mean, q.variance), x)
    drawn = network.forward(q.sample(100_000, randomness.seeded(0)), x)
    assert ((drawn.mean(0) - mean) / (variance / len(drawn)).sqrt()).abs().max() < 4
    torch.testing.assert_close(drawn.var(0), variance, rtol=0.025, atol=0)


@pytest.mark.parametrize("parameters", ["all", "last_layer"])
def test_moment_gradients_match_finite_differences(parameters):
    x = torch.randn(4, 2, dtype=torch.float64)
    network = Network(mlp(2, 5, 4, 2, activation=nn.ReLU).double(), x, parameters)
    moments, pulled = Moments(network, "test"), torch.randn(2, 4, 2).double()
    point = torch.stack([network.weights, 0.1 + torch.rand_like(network.weights)])
    direction = torch.randn_like(point)
    ahead, behind = (
        moments.forward(moments.weights(*point + e * direction), x) for e in (1e-6, -1e-6)
    )
    slope = (moments.pull(moments.weights(*point), x, pulled) * direction).sum()
    assert float(slope) == pytest.approx(float(((ahead - behind) * pulled).sum()) / 2e-6, rel=1e-6)


def test_filtering_matches_the_moments_of_the_noise_precision():
    x = torch.ones(1, 1, dtype=torch.float64)
    moments = Moments(Network(nn.Linear(1, 1, bias=False).double(), x), "test")
    weights, noise = moments.weights(0 * x[0], 0.3 * x[0]), np.array([[60.0, 30.0]])
    arrays = (moments.table, weights, moments.tape(), x.numpy(), 2 * x.numpy())
    filtering.absorb(*arrays, np.array([0]), noise, np.ones(1))

    def tilted(p, power):
        fit = stats.norm.pdf(2, 0, (0.3 + 1 / p) ** 0.5)
        return p**power * stats.gamma.pdf(p, 60, scale=1 / 30) * fit

    total, first, second = (integrate.quad(tilted, 0.5, 5, (power,))[0] for power in range(3))
    mean, (shape, rate) = first / total, noise[0]
    assert shape / rate - 2 == pytest.approx(mean - 2, rel=0.05)
    assert shape / rate**2 == pytest.approx(second / total - mean**2, rel=0.005)


def test_refining_the_prior_learns_its_scale():
    observed = np.random.default_rng(0).normal(0, 3, 400)
    sites = np.zeros((400, 4))
    sites[:, 0], gamma = 1 / 1.2, np.full(2, 6.0)
    weights = np.stack([100 * observed, np.ones(400)]) / (100 + 1 / 1.2)
    for _ in range(10):
        filtering.refine_prior(weights, sites, gamma, np.ones(400))
    assert filtering.expected_variance(gamma) == pytest.approx(observed.var(), rel=0.06)
    assert gamma[0] == pytest.approx(206, rel=0.1)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_the_estimators_agree_on_a_minibatch():
    net = mlp(1, 4, 1, activation=nn.ReLU)
    model, checkpointed = flat_model(net), flat_model(Checkpointed(*net))
    mean = torch.cat([model.network.weights, torch.zeros(1)])
    scale, batch = torch.full_like(mean, 0.3), model.data[:12]
    scale[-1], noise = 0.05, NormalPool(mean, randomness.seeded(0))
    exact = torch.cat(Analytic(model)(model, mean, scale, batch))
    sampled = torch.cat(Sampled(20_000, noise)(model, mean, scale, batch))
    assert (sampled - exact).norm() < 0.02 * exact.norm()
    local = LocallySampled(checkpointed, noise)
    assert "2 layers" in str(local)
    found = torch.stack([torch.cat(local(checkpointed, mean, scale, batch)) for _ in range(400)])
    assert ((found.mean(0) - exact) / (found.std(0) / 20)).abs().max() < 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_compiled_step_is_the_plain_one(dtype, monkeypatch):
    model = model_of(mlp(1, 4, 1).to(dtype), *sine(24), prior=priors.Flat())
    position, prior = torch.randn(28, dtype=dtype), NormalDensity(torch.rand(13, dtype=dtype))

    def step():
        noise = NormalPool(position, randomness.seeded(0))
        family = covariances.Factorised(Sampled(1, noise), 1, noise)
        return family.gradient(model, prior, position, model.data)

    compiled = step()
    monkeypatch.setattr(covariances, "compilable", lambda _: False)
    torch.testing.assert_close(compiled, step(), rtol=1e-4, atol=1e-4)


def test_graves_sums_the_squares_of_row_gradients():
    model = flat_model(mlp(1, 3, 1))
    mean = torch.cat([model.network.weights, torch.zeros(1)])
    batch, scale = model.data[:12], torch.full_like(mean, 1e-4)
    rows = torch.cat([model.gradient(mean[None], batch[n : n + 1]) / 24 for n in range(12)])
    tempered = model.using(likelihood=Tempered(model.likelihood, 0.5))
    by_scale = Graves(10_000, NormalPool(mean, randomness.seeded(0)))(tempered, mean, scale, batch)[
        1
    ]
    expected = -2 * 2 * rows.square().sum(0) * 1e-8
    torch.testing.assert_close(by_scale[:-1], expected[:-1], rtol=0.08, atol=0)


def test_local_noise_leaves_out_weights_that_a_row_meets_twice():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.along, self.twice, self.tied, self.once = (nn.Linear(3, 3) for _ in range(4))

        def forward(self, x):
            x = self.twice(self.twice(self.along(x).sum(1)))
            return self.once(self.tied(x) @ self.tied.weight)

    slots = Local(Network(Mixed(), torch.randn(5, 2, 3))).slots
    assert [slot.name for slot in slots] == ["once.weight"]


def test_tilting_is_the_gradient_of_the_alpha_energy():
    model = flat_model(nn.Linear(1, 1))
    f, h, y = torch.randn(5, 24, 1).double(), torch.randn(5, 1).double(), model.data.y

    def energy(f, h):
        return 5 * (0.5 * model.likelihood.given(f, h).log_prob(y)).logsumexp(0) / 0.5

    found = Tilted(model.likelihood, 0.5).gradient(f, y, h)
    torch.testing.assert_close(found, differentiate(energy, f, h))


def test_the_concrete_gradient_matches_autograd():
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Tanh(), nn.Linear(9, 1)).double()
    x, y = torch.randn(8, 2, 4), torch.randn(8)
    model = model_of(net, x, y, likelihoods.Gaussian(std=1.0), priors.Normal())
    layout, weights = model.network.layout, model.network.weights
    columns, position = (
        concrete.Columns(layout, weights),
        torch.cat([weights, torch.tensor([-1, -2])]),
    )
    uniform = columns.uniform(3, randomness.seeded(0))

    def bound(position):
        logits, total = position[-2:].repeat_interleave(torch.tensor([2, 9])), 0
        for mask in ((uniform.logit() - logits) / 0.1).sigmoid() / (1 - logits.sigmoid()):
            tensors = layout.unflatten(position[:-2])
            tensors["0.weight"] = tensors["0.weight"] * mask[:2, None]
            tensors["3.weight"] = tensors["3.weight"] * mask[2:]
            errors = torch.func.functional_call(net, tensors, model.data.x) - model.data.y
            total = total - sum(t.square().sum() for t in (errors, *tensors.values())) / 2 / 3
        return total + logits.sum() / 2

    found = concrete.Bound(columns, 3, randomness.seeded(0)).gradient(model, position, model.data)
    torch.testing.assert_close(found, differentiate(bound, position)[0])


def test_the_scale_mixture_is_a_density_with_its_gradient():
    weights = torch.tensor([[0.0, 0.003, -0.02, 1.0, 300.0]], dtype=torch.float64)
    density = priors.ScaleMixture(0.25, 2.0, 0.01).bind(Layout({"w": weights[0]}), weights)
    small = weights[0, :4]
    expected = np.log(0.25 * stats.norm.pdf(small, 0, 2) + 0.75 * stats.norm.pdf(small, 0, 0.01))
    far = np.log(0.25) + stats.norm.logpdf(300, 0, 2)
    assert float(density.log_prob(weights)) == pytest.approx(expected.sum() + far)
    density.add_gradient(weights, total := torch.zeros_like(weights))
    torch.testing.assert_close(total, differentiate(density.log_prob, weights)[0])


def test_the_scale_mixture_learns_its_components():
    weights = torch.randn(1, 20_000) * torch.where(torch.rand(20_000) < 0.2, 3.0, 0.1)
    density = priors.ScaleMixture(narrow=0.5, learn=True).bind(Layout({"w": weights[0]}), weights)
    for _ in range(30):
        density = density.refitted(weights)
    assert density.parts["w"] == pytest.approx((0.2, 3.0, 0.1), rel=0.05)
