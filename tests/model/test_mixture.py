"""The mixture likelihood: its two forms agree, and its results describe one distribution."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from mixtures import KINDS, made
from scipy import stats

from dubiety.data import Data
from dubiety.model.distributions.support import Support, grid_step
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods.base import differentiate
from dubiety.model.likelihoods.mixture import Mixture
from dubiety.model.predictive import Blocks, Predictive

CASES = pytest.mark.parametrize(("kind", "count"), list(itertools.product(KINDS, [1, 3])))


def predictive(likelihood, f, h):
    blocks = Blocks(lambda rows: likelihood.given(f[:, rows], h), f.shape[1], 8, 4096)
    return Predictive(blocks, (), torch.float64)


@CASES
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-6), (torch.float32, 3e-3)])
def test_the_compiled_form_agrees_with_autograd(kind, count, dtype, error):
    likelihood, f, h = made(kind, count, 300)
    rows = Data(
        f[0], likelihood.given(3 * f, h + 1).sample(1, [0])[0], censored=torch.rand(300) < 0.2
    )
    if kind == "amounts":
        likelihood, rows = (
            replace(likelihood, saturation=0.7),
            replace(rows, exposure=torch.rand(300).double() + 0.1),
        )
    y, weight = likelihood.encode(rows), torch.rand(300).double()
    for form in (likelihood, likelihood.for_warm_start()):

        def total(f, h, form=form):
            return form.log_prob(f, y, h) @ weight

        found = form.value_and_gradient(*(t.to(dtype) for t in (f, y, h, weight)))
        for ours, theirs in zip(found, (total(f, h), *differentiate(total, f, h)), strict=True):
            torch.testing.assert_close(ours.double(), theirs, rtol=error, atol=error)


@CASES
def test_moments_quantiles_and_scores_are_those_of_its_draws(kind, count):
    p = predictive(*made(kind, count, 2))
    drawn = p.sample(200_000)
    assert ((drawn.mean(0) - p.mean).abs() < 0.015 * p.std).all()
    torch.testing.assert_close(drawn.std(0), p.std, rtol=0.06, atol=0)
    for q in (0.01, 0.3, 0.5, 0.95):
        point = p.quantile(q)
        assert ((drawn <= point).double().mean(0) > q - 0.004).all()
        assert ((drawn < point).double().mean(0) < q + 0.004).all()
        torch.testing.assert_close(
            p.cdf(point), (drawn <= point).double().mean(0), atol=0.004, rtol=0
        )
    y = drawn[0]
    expected = (drawn - y).abs().mean(0) - (drawn - drawn.roll(1, 0)).abs().mean(0) / 2
    torch.testing.assert_close(p.crps(y), expected, rtol=0.025, atol=0)


@CASES
def test_probabilities_are_the_steps_and_slopes_of_the_distribution_function(kind, count):
    likelihood, f, h = made(kind, count, 200)
    p, support = predictive(likelihood, f, h), likelihood.support
    y = p.sample(1)[0]
    has_mass = torch.isin(y, y.new_tensor([*support.atoms, support.low, support.high])) | (
        support.step > 0
    )
    gap = 1e-7 * y.abs().clamp(min=1e-3)
    jump = p.cdf(y) - p.cdf(y - (support.step / 2 or gap))
    torch.testing.assert_close(
        p.log_prob(y).exp(), jump.where(has_mass, jump / gap), rtol=2e-3, atol=1e-6
    )


def test_light_tails_on_a_log_scale_give_the_log_normal():
    likelihood = Mixture(
        Transform(0, 1e-9, 0, 1e15, np.log(1e9)), Support(low=0), floor=0, heaviest=0
    )
    f, h = torch.tensor([[[0.4, 0.0]]]).double(), torch.tensor([[np.log(0.6), 0]])
    p, exact = predictive(likelihood, f, h), stats.lognorm(0.6, scale=np.exp(0.4))
    found = [p.mean, p.std, p.quantile(0.9), p.log_prob([2.0])]
    np.testing.assert_allclose(
        torch.cat(found), [exact.mean(), exact.std(), exact.ppf(0.9), exact.logpdf(2)], rtol=2e-3
    )


def test_the_mean_is_proportional_to_the_exposure_and_zeros_thin_out():
    likelihood, f, h = made("amounts", 3, 1)
    likelihood, f = replace(likelihood, saturation=0.7, exposure=2.0), f.expand(-1, 4, -1)
    exposure = torch.tensor([0.1, 1, 2, 50]).double()
    p = predictive(likelihood, f, h).exposed(exposure)
    torch.testing.assert_close(p.mean / exposure, (p.mean[2] / 2).expand(4))
    assert p.cdf(0)[0] > p.cdf(0)[1] > p.cdf(0)[2]
    assert ((p.sample(100_000).mean(0) - p.mean).abs() < 0.015 * p.std).all()
    for y in (torch.zeros(4).double(), torch.arange(1, 5).double()):
        encoded = likelihood.encode(Data(y, y[:, None], exposure=exposure))
        torch.testing.assert_close(
            likelihood.log_prob(f, encoded, h).exp().mean(0).log(), p.log_prob(y)
        )


def test_what_the_repeats_show():
    g = np.random.default_rng(0)
    noise = g.normal(size=2000)
    assert Support.of(noise) == Support.of(noise.round(3)) == Support()
    assert Support.of(g.poisson(3, 2000).astype(float)) == Support(1, 0, 0)
    assert Support.of((4 + noise).round().clip(1, 5)) == Support(1, 1, 1, 5)
    assert Support.of(noise.clip(None, 1.5)) == Support(high=1.5, atoms=(1.5,))
    assert Support.of(noise * (g.random(2000) < 0.7)) == Support(atoms=(0,))
    assert [grid_step((3 * noise).round() * step + 7) for step in (0.1, 0.25, 500)] == [
        0.1,
        0.25,
        500,
    ]
    assert grid_step((1e4 * noise).round()) == 1


def test_the_prior_has_its_slope_and_integrates_to_one():
    likelihood, axis = made("plain", 1, 1)[0], torch.linspace(-14, 8, 441).double()
    h = torch.cartesian_prod(axis, axis)
    assert likelihood.log_prior(h).exp().sum() * 0.05**2 == pytest.approx(1, abs=1e-4)
    torch.testing.assert_close(
        likelihood.prior_gradient(h), differentiate(likelihood.log_prior, h)[0]
    )
