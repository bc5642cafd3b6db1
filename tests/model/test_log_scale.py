"""The distribution of a positive, skewed target."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from dubiety.model.distributions.log_scale import LogScale
from dubiety.model.distributions.observation import LocationScale
from dubiety.model.predictive import Blocks, Predictive

LOCS, SCALES = np.array([0.0, 0.4]), np.array([0.3, 0.5])


def mixture(df=None, shift=0.0, ceiling=50.0, rows=1):
    loc, scale = (torch.tensor(v)[:, None, None] for v in (LOCS, SCALES))
    degrees = torch.full((2, 1, 1), df).double() if df else None

    def make(span):
        return LocationScale(loc.expand(2, span.stop - span.start, 1), scale, degrees)

    plain = Predictive(Blocks(make, rows, 8, most_rows=4096), (), torch.float64)
    limits = torch.tensor([[shift], [ceiling]]).double()
    return plain.through(lambda base: LogScale(base, *limits))


def test_normal_noise_gives_the_log_normal():
    p, parts = mixture(), stats.lognorm(SCALES, scale=np.exp(LOCS))
    np.testing.assert_allclose(p.mean, parts.mean().mean(), rtol=1e-5)
    np.testing.assert_allclose(p.aleatoric_std**2, parts.var().mean(), rtol=1e-3)
    np.testing.assert_allclose(p.epistemic_std**2, parts.mean().var(), rtol=1e-4)
    np.testing.assert_allclose(p.log_prob([2.0]), np.log(parts.pdf(2).mean()))
    for q in (1e-4, 0.05, 0.5, 0.999):
        np.testing.assert_allclose(parts.cdf(p.quantile(q).item()).mean(), q, rtol=1e-6)


@pytest.mark.parametrize(("df", "shift"), [(2.6, 0.0), (5.0, 0.0), (5.0, 0.8)])
def test_heavy_tails_keep_a_finite_mean_and_variance(df, shift):
    logs = np.linspace(-20, 40, 60_001)
    y = np.exp(logs)
    many, p = mixture(df, shift, 2.0, len(y)), mixture(df, shift, 2.0)
    density, zero = many.log_prob(y).exp().numpy() * y, p.cdf(y[0]).item()
    mass, mean, square = (integrate.trapezoid(density * y**k, logs) for k in range(3))
    np.testing.assert_allclose(mass + zero, 1, rtol=1e-5)
    np.testing.assert_allclose(p.mean, mean, rtol=2e-3)
    np.testing.assert_allclose(p.std**2, square - mean**2, rtol=1e-2)
    below = many.cdf(y).numpy()
    crps = integrate.trapezoid((below - (y >= 1.3)) ** 2 * y, logs)
    np.testing.assert_allclose(p.crps([1.3]), crps, rtol=2e-2)
    drawn = p.sample(20_000)
    np.testing.assert_allclose((drawn <= 9).double().mean(), p.cdf(9), atol=3e-3)
    np.testing.assert_allclose(p.cdf(p.quantile(0.995)), 0.995, rtol=1e-6)


def test_nothing_lies_below_zero():
    p = mixture(5.0, shift=0.8)
    zero = stats.t(5, LOCS, SCALES).cdf(np.log(0.8)).mean()
    assert (p.cdf(-0.1), p.quantile(0.9 * zero), p.sample(500).min()) == (0, 0, 0)
    np.testing.assert_allclose([p.cdf(0), p.log_prob([0.0]).exp()], zero, rtol=1e-6)
    assert p.quantile(1.1 * zero) > 0


def test_joined_predictions_keep_each_part():
    a, b = mixture(5.0, rows=2), mixture(None, rows=3)
    assert a.mean.shape == (2,)
    y = torch.arange(1.0, 6)
    both = Predictive.joined([a, b])
    assert both.mean.equal(torch.cat([a.mean, b.mean]))
    assert both.log_prob(y).equal(torch.cat([a.log_prob(y[:2]), b.log_prob(y[2:])]))
