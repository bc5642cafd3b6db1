"""Counts, levels and users' own likelihoods, against SciPy and autograd."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions, nn

import dubiety
from dubiety import DubietyError, likelihoods
from dubiety.data import Data
from dubiety.model.likelihoods import resolve
from dubiety.model.likelihoods.base import differentiate
from dubiety.model.predictive import Blocks, Predictive

ONE = torch.ones(1).double()


def predictive(likelihood, f, h=None):
    h = f.new_zeros(len(f), 0) if h is None else h
    return Predictive(
        Blocks(lambda rows: likelihood.given(f[:, rows], h), f.shape[1], 8, 99), (), f.dtype
    )


def agrees(p, exact, y, error):
    """`p` against SciPy's version ``(S, N)`` of its components."""
    discrete = hasattr(exact, "pmf")
    np.testing.assert_allclose(
        p.log_prob(y).exp(), (exact.pmf if discrete else exact.pdf)(y).mean(0), rtol=1e-5
    )
    np.testing.assert_allclose(p.cdf(y), exact.cdf(y).mean(0), atol=error)
    for q in (0.02, 0.5, 0.95):
        found = p.quantile(q).numpy()
        assert (exact.cdf(found).mean(0) > q - error).all()
        assert (exact.cdf(found - discrete).mean(0) < q + error).all()
    drawn = exact.rvs((40_000, *exact.mean().shape), random_state=0).reshape(-1, len(y))
    other = np.random.default_rng(0).permutation(drawn)
    crps = np.abs(drawn - y).mean(0) - np.abs(drawn - other).mean(0) / 2
    np.testing.assert_allclose(p.crps(y), crps, rtol=0.04)
    np.testing.assert_allclose(p.mean, exact.mean().mean(0), rtol=1e-6)
    np.testing.assert_allclose(p.aleatoric_std**2, exact.var().mean(0), rtol=1e-6)
    assert ((p.sample(20_000).mean(0) - p.mean).abs() < 0.04 * p.std).all()


def test_the_negative_binomial():
    f, h = torch.randn(3, 4, 1).double() + 1, torch.tensor([[0.2], [-0.3], [-1.0]]).double()
    shape, mean = (-2 * h).exp().numpy(), f[..., 0].exp().numpy()
    exact = stats.nbinom(shape, shape / (shape + mean))
    agrees(predictive(likelihoods.NegativeBinomial(), f, h), exact, np.arange(4.0), 1e-9)


FUNCTIONS = {
    "gamma": (
        lambda f: distributions.Gamma(0.7, f[:, 0].exp()),
        lambda f: stats.gamma(0.7, 0, np.exp(-f)),
    ),
    "student": (lambda f: distributions.StudentT(4.0, f[..., 0]), lambda f: stats.t(4, f)),
    "beta": (
        lambda f: distributions.Beta(f.exp(), torch.tensor(2.0)),
        lambda f: stats.beta(np.exp(f), 2),
    ),
    "binomial": (
        lambda f: distributions.Binomial(9, logits=f),
        lambda f: stats.binom(9, special.expit(f)),
    ),
    "large counts": (
        lambda f: distributions.Poisson((f / 9 + 8).exp()),
        lambda f: stats.poisson(np.exp(f / 9 + 8)),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_a_whole_prediction(name, monkeypatch):
    # `torch.export`, in any earlier test, switches this off for the whole process.
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)
    (function, frozen), f = FUNCTIONS[name], 0.5 * torch.randn(3, 4, 1).double()
    exact = frozen(f[..., 0].numpy())
    agrees(predictive(likelihoods.Custom(function, (1,)), f), exact, exact.ppf(0.7)[0], 3e-3)
    assert distributions.Distribution._validate_args


def test_ordinal_probabilities_are_differences_of_sigmoids():
    y = torch.tensor([[1.0], [2], [2], [5], [10]]).double()
    likelihood, f = likelihoods.Ordinal().bind(y, ONE), torch.randn(2, 5, 1).double()
    h = likelihood.start(f, y)
    p, cuts = predictive(likelihood, f, h), f.new_tensor(likelihood.cuts)
    torch.testing.assert_close(
        torch.stack([p.cdf(v) for v in (1, 3, 5)], 1), (cuts - f).sigmoid().mean(0)
    )
    encoded = likelihood.encode(Data(y, y))
    torch.testing.assert_close(
        likelihood.log_prob(f, encoded, h).exp().mean(0), p.log_prob(y).exp()
    )
    drawn = p.sample(50_000)
    crps = (drawn - y.T).abs().mean(0) - (drawn - drawn.roll(1, 0)).abs().mean(0) / 2
    torch.testing.assert_close(
        (p.mean, p.std, p.crps(y)), (drawn.mean(0), drawn.std(0), crps), rtol=0.04, atol=0
    )


@pytest.mark.parametrize(
    "name", ["gaussian", "student_t", "poisson", "negative_binomial", "bernoulli", "categorical"]
)
def test_weighted_closed_forms_agree_with_autograd(name):
    y, weight = torch.randint(2, (50, 1)).double(), torch.rand(50).double()
    likelihood = resolve(name).bind(y, ONE)
    f = torch.randn(3, 50, likelihood.outputs(y)).double()
    exposure = weight + 0.5 if name in ("poisson", "negative_binomial") else None
    y = likelihood.encode(Data(y, y, exposure=exposure))
    h = likelihood.start(f, y) + 0.3

    def total(f, h):
        return likelihood.log_prob(f, y, h) @ weight

    expected = (total(f, h), *differentiate(total, f, h))
    torch.testing.assert_close(likelihood.value_and_gradient(f, y, h, weight), expected)


@dataclass(frozen=True)
class Doubled(likelihoods.Gaussian):
    def given(self, f, h):
        family = super().given(f, h)
        return replace(family, loc=2 * family.loc)


class Halved(likelihoods.Poisson):
    def given(self, f, h):
        return super().given(f / 2, h)


@pytest.mark.parametrize(("likelihood", "weight"), [(Doubled(std=0.1), 0.5), (Halved(), 2.0)])
def test_a_subclass_is_fitted_and_saved_as_it_is_written(likelihood, weight, tmp_path):
    x, net = torch.randn(500, 1), nn.Linear(1, 1)
    y = torch.poisson(x.exp()) if weight == 2 else x + torch.randn(500, 1) / 10
    posterior = dubiety.fit(net, (x, y), likelihood, method="map", prior=dubiety.priors.Normal(9))
    assert posterior.sample_weights(1)["weight"].item() == pytest.approx(weight, rel=0.08)
    posterior.save(tmp_path / "m.dub")
    loaded = dubiety.load(tmp_path / "m.dub", net, likelihood=likelihood)
    assert loaded.predict(x).mean.equal(posterior.predict(x).mean)


def test_a_function_that_gives_classes_has_probabilities():
    x = torch.randn(200, 1)
    own = likelihoods.Custom(lambda f: distributions.Bernoulli(torch.special.ndtr(f[:, 0])))
    posterior = dubiety.fit(nn.Linear(1, 1), (x, x[:, 0] + torch.randn(200) > 0), own, method="map")
    assert posterior.predict([[1.0]]).probs[0, 1] == pytest.approx(0.84, abs=0.07)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda f: f, "not an object from torch.distributions"),
        (lambda f: distributions.Normal(f[:, 0], f[:, 5]), "fails on outputs of shape"),
        (lambda f: distributions.Normal(f, 1.0), "needs targets shaped as its draws"),
        (lambda f: distributions.Poisson(f[:, 0].exp()), "row 0 is outside the support"),
        (lambda f: distributions.Gamma(2.0, f[:, 0].exp()), "row 19 .* on its edge"),
    ],
)
def test_a_function_that_does_not_suit_is_refused(function, message):
    with pytest.raises(DubietyError, match=message):
        dubiety.fit(nn.Linear(1, 2), (torch.randn(20, 1), torch.linspace(0.5, 0, 20)), function)


def test_a_mixture_from_torch_has_quantiles():
    def humps(f):
        shares = distributions.Categorical(logits=torch.zeros_like(f))
        return distributions.MixtureSameFamily(shares, distributions.Normal(f, 1.0))

    p = predictive(likelihoods.Custom(humps, (2,)), torch.tensor([[[-4.0, 4.0]]]).double())
    np.testing.assert_allclose(p.quantile([0.25, 0.75])[:, 0], [-4, 4], atol=0.02)
