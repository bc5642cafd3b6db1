import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from dubiety import DubietyError, metrics
from dubiety.model.distributions import student_cdf
from dubiety.model.distributions.counts import Counts
from dubiety.model.distributions.observation import Choices, LocationScale
from dubiety.model.predictive import Blocks, Predictive
from dubiety.runtime import budget


def predictive(family, *parameters, **options):
    """A mixture whose `parameters` are ``(S, N, ...)``, or ``(S, 1, 1)`` for all rows."""
    rows = parameters[0].shape[1]

    def make(span):
        return family(
            *(p.double()[:, span if p.shape[1] == rows else slice(None)] for p in parameters)
        )

    return Predictive(Blocks(make, rows, 8, most_rows=3), (), torch.float64, **options)


def mixture(kind, draws=4, rows=5):
    """A prediction, and SciPy's version of its components."""
    loc, scale = (
        3 * torch.randn(draws, rows, 1).double(),
        torch.randn(draws, rows, 1).double().exp(),
    )
    if kind == "normal":
        return predictive(LocationScale, loc, scale), stats.norm(loc[..., 0], scale[..., 0])
    if kind == "poisson":
        return predictive(Counts, scale.log() + 2), stats.poisson(scale[..., 0] * math.exp(2))
    df = torch.linspace(4.5, 30, draws).double()[:, None, None]
    return predictive(LocationScale, loc, scale, df), stats.t(
        df[..., 0], loc[..., 0], scale[..., 0]
    )


KINDS = pytest.mark.parametrize("kind", ["normal", "student", "poisson"])


@KINDS
def test_moments_density_and_distribution(kind):
    p, parts = mixture(kind)
    y = np.arange(5.0)
    np.testing.assert_allclose(p.mean, parts.mean().mean(0))
    np.testing.assert_allclose(p.epistemic_std**2, parts.mean().var(0))
    np.testing.assert_allclose(p.aleatoric_std**2, parts.var().mean(0))
    np.testing.assert_allclose(p.std**2, p.epistemic_std**2 + p.aleatoric_std**2)
    density = parts.pmf(y) if kind == "poisson" else parts.pdf(y)
    np.testing.assert_allclose(p.log_prob(y), np.log(density.mean(0)))
    np.testing.assert_allclose(p.cdf(y), parts.cdf(y).mean(0), rtol=1e-6)
    np.testing.assert_allclose(p.cdf(2), parts.cdf(2).mean(0), rtol=1e-6)


@KINDS
@given(q=st.floats(1e-6, 1 - 1e-6), seed=st.integers(0, 99))
def test_quantiles_are_those_of_the_mixture(kind, q, seed):
    torch.manual_seed(seed)
    p, parts = mixture(kind)
    found = p.quantile(q).numpy()
    if kind == "poisson":
        assert (parts.cdf(found).mean(0) >= q).all()
        assert (parts.cdf(found - 1).mean(0) < q).all()
    else:
        np.testing.assert_allclose(parts.cdf(found).mean(0), q, atol=1e-6 * min(q, 1 - q) + 1e-14)


@KINDS
def test_samples_follow_the_mixture(kind):
    p, _ = mixture(kind)
    samples, point = p.sample(20_000), p.quantile(0.3)
    assert samples.shape == (20_000, 5)
    torch.testing.assert_close(
        (samples <= point).double().mean(0), p.cdf(point), atol=0.015, rtol=0
    )


@KINDS
def test_crps_is_its_integral(kind):
    p, parts = mixture(kind, draws=8, rows=2)
    y = np.array([1.0, 30.0])
    grid = np.arange(-300, 300, 0.002) + 0.001
    below = parts.cdf(grid[:, None, None]).mean(1)
    expected = integrate.trapezoid((below - (grid[:, None] >= y)) ** 2, grid, axis=0)
    np.testing.assert_allclose(p.crps(y), expected, rtol=2e-3)
    assert metrics.crps(p, y) == pytest.approx(expected.mean(), rel=2e-3)


def test_student_distribution_function():
    df = torch.tensor([2.01, 3, 8, 50, 1e4]).double()[:, None]
    z = torch.linspace(-9, 9, 2001).double().sinh().expand(5, -1)
    np.testing.assert_allclose(student_cdf.cdf(z, df), stats.t.cdf(z, df), rtol=1e-6, atol=1e-12)


def test_a_prediction_too_large_to_keep_gives_the_same_results(monkeypatch):
    kept = mixture("student", rows=10)[0]
    monkeypatch.setattr(budget, "CACHE_BYTES", 0)
    torch.manual_seed(0)
    remade = mixture("student", rows=10)[0]
    assert len(remade._kept) == 1
    torch.testing.assert_close((remade.std, remade.interval(0.8)), (kept.std, kept.interval(0.8)))


def test_classes_split_their_entropy():
    # In row 0 the draws are sure and disagree; in row 1 they agree on a coin.
    probs = torch.tensor([[[1, 0], [0.5, 0.5]], [[0, 1], [0.5, 0.5]]])[:, :, None]
    p = predictive(Choices, probs.log(), classes=["no", "yes"])
    np.testing.assert_allclose(p.probs, 0.5, rtol=1e-6)
    np.testing.assert_allclose(p.entropy, math.log(2), rtol=1e-6)
    np.testing.assert_allclose(p.mutual_information, [math.log(2), 0], atol=1e-6)
    np.testing.assert_allclose(p.log_prob(["yes", "no"]), math.log(0.5), rtol=1e-6)
    with pytest.raises(DubietyError, match="class 'maybe'"):
        p.log_prob(["yes", "maybe"])
    assert not hasattr(p, "std")


def test_class_scores():
    probs = torch.tensor([[0.9, 0.1, 0.0], [0.9, 0.05, 0.05], [0.2, 0.2, 0.6]])
    p, y = predictive(Choices, probs.log()[None, :, None]), [0, 1, 2]
    assert metrics.scores(p, y) == pytest.approx(
        {
            "log_likelihood": math.log(0.9 * 0.05 * 0.6) / 3,
            "accuracy": 2 / 3,
            "brier_score": (0.02 + 0.81 + 0.9025 + 0.0025 + 0.24) / 3,
            "calibration_error": (0.8 + 0.4) / 3,
        }
    )
    frequencies = torch.nn.functional.one_hot(p.sample(20_000)).double().mean(0)
    np.testing.assert_allclose(frequencies, probs, atol=0.015)


def test_number_scores_tell_right_noise_from_wrong():
    y = torch.tensor(stats.norm.ppf((np.arange(200) + 0.5) / 200))
    right, narrow = (
        metrics.scores(
            predictive(LocationScale, torch.zeros(1, 200, 1), torch.full((1, 1, 1), s)), y
        )
        for s in (1.0, 0.5)
    )
    expected = {"log_likelihood": -1.4189, "rmse": 1, "crps": math.pi**-0.5, "coverage": 0.9}
    assert right == pytest.approx(expected | {"width": 3.2897, "calibration_error": 0}, abs=0.005)
    assert narrow["coverage"] == pytest.approx(0.589, abs=0.005)
    assert narrow["calibration_error"] > 0.09


def test_counts_can_be_calibrated():
    y = stats.poisson.ppf((np.arange(200) + 0.5) / 200, 1)
    assert metrics.calibration_error(predictive(Counts, torch.zeros(1, 200, 1)), y) < 0.005


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.log_prob(torch.zeros(5, 2)), r"shape \(5, 2\)"),
        (lambda p: p.log_prob(torch.zeros(1, 5)), r"shape \(1, 5\)"),
        (lambda p: p.log_prob(torch.zeros(1)), r"shape \(1,\)"),
        (lambda p: p.interval(90), "between 0 and 1"),
        (lambda p: p.quantile(1), "between 0 and 1"),
        (lambda p: p.sample(10**12), "GiB"),
        (lambda p: p.probs, "no probs"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(DubietyError, match=message):
        call(mixture("normal")[0])


def test_crps_of_counts_with_a_far_component():
    rates = np.array([3.0] * 19 + [4000.0])
    p = predictive(Counts, torch.tensor(rates).log()[:, None, None])
    counts = np.arange(6000)
    below = stats.poisson(rates[:, None]).cdf(counts).mean(0)
    np.testing.assert_allclose(p.crps([5]), ((below - (counts >= 5)) ** 2).sum(), rtol=0.2)
