import pytest
import torch
from scipy import stats
from support import mlp, model_of, sine
from torch import nn

import dubiety
from dubiety import likelihoods, priors


@pytest.mark.parametrize(
    ("prior", "scale"), [(priors.StudentT(4, 2), 2 / 3), (priors.Cauchy(2), 2 / 9)], ids=repr
)
def test_the_density_is_students_with_neals_scale(prior, scale):
    density = model_of(
        nn.Linear(9, 1).double(), torch.randn(5, 9), torch.randn(5), prior=prior
    ).prior
    weights = torch.randn(3, 10).double().requires_grad_()
    expected = stats.t.logpdf(weights.detach(), prior.df, scale=[scale] * 9 + [2]).sum(1)
    assert density.log_prob(weights).tolist() == pytest.approx(expected)
    total = torch.ones_like(weights)
    density.add_gradient(weights.detach(), total)
    torch.testing.assert_close(
        total - 1, torch.autograd.grad(density.log_prob(weights).sum(), weights)[0]
    )


@pytest.mark.parametrize(
    ("prior", "cdf"),
    [
        (priors.Normal(2), stats.norm(0, 2).cdf),
        (priors.StudentT(3, 2), stats.t(3, 0, 2).cdf),
        (priors.Cauchy(), stats.cauchy.cdf),
        ("auto", stats.t(2).cdf),
        (
            priors.ScaleMixture(0.3, 2, 0.1),
            lambda w: 0.3 * stats.norm.cdf(w / 2) + 0.7 * stats.norm.cdf(w / 0.1),
        ),
    ],
    ids=["normal", "t", "cauchy", "auto", "mixture"],
)
def test_draws_follow_the_prior(prior, cdf):
    biases = dubiety.sample_prior(nn.Linear(1, 1), [[0.0]], prior, 5000)
    assert stats.kstest(biases.flatten(), cdf).pvalue > 0.005


@pytest.mark.parametrize("width", [10, 1000])
def test_cauchy_outputs_stay_cauchy_at_any_width(width):
    """With units that saturate, the output is the mean of the weights, up to signs."""
    f = dubiety.sample_prior(mlp(1, width, 1, bias=False), [[1e6]], priors.Cauchy(), 2000)
    assert stats.kstest(f.flatten(), stats.cauchy.cdf).pvalue > 0.005


def test_students_outputs_become_normal_with_width():
    nets = (mlp(1, width, 1, bias=False) for width in (1, 1000))
    draws = (dubiety.sample_prior(net, [[1e6]], priors.StudentT(4), 4000) for net in nets)
    narrow, wide = (stats.kstest(f.flatten(), stats.norm(0, 2**0.5).cdf).pvalue for f in draws)
    assert narrow < 1e-4 < 0.005 < wide


def test_the_covariance_of_wide_draws_is_the_nngp_kernel():
    net, x, prior = mlp(2, 500, 1, activation=nn.ReLU), torch.randn(4, 2), priors.Normal(0.3)
    process = dubiety.fit(net, (x, x[:, 0]), likelihoods.Gaussian(1.0), prior=prior, method="nngp")
    kernel, f = process.kernel(x), dubiety.sample_prior(net, x, prior, 4000)[..., 0]
    assert (f.T.cov() - kernel).norm() < 0.07 * kernel.norm()


def test_a_seed_gives_the_same_functions_and_nothing_else_changes():
    net, x = mlp(1, 5, 2), sine(9)[0]
    before = torch.get_rng_state(), net[0].weight.clone()
    f = dubiety.sample_prior(net, x, n=4)
    assert f.shape == (4, 9, 2)
    torch.testing.assert_close(dubiety.sample_prior(net, x[5:].numpy(), n=4), f[:, 5:])
    torch.testing.assert_close((torch.get_rng_state(), net[0].weight), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"prior": priors.Flat()}, "Flat"), ({"n": 0}, "at least 1"), ({"n": 10**12}, "fewer")],
)
def test_refusals(options, cause):
    with pytest.raises(dubiety.DubietyError, match=cause):
        dubiety.sample_prior(mlp(1, 5, 1), [[0.0]], **options)


@pytest.mark.parametrize("prior", [priors.StudentT(), priors.Cauchy()], ids=repr)
def test_a_heavy_prior_can_be_fitted(prior):
    x, y = sine(100)
    p = dubiety.fit(mlp(1, 20, 1), (x, y), "gaussian", prior=prior, effort="quick").predict(x)
    assert dubiety.metrics.rmse(p, y) < 0.13
