from itertools import repeat

import numpy as np
import pytest
import torch
from scipy import stats

from dubiety.runtime import randomness
from dubiety.runtime.fast_normals import Normals
from dubiety.sampling.kernels import stochastic
from dubiety.sampling.kernels.metric import Metric
from dubiety.sampling.kernels.stochastic import NoisyDensity, StepSizes


def test_bulk_noise_is_independent_standard_normal_and_seeded():
    like = torch.empty(3, 100_001)
    source, again = (Normals(like, randomness.seeded(0)) for _ in range(2))
    first, second = next(source).flatten(), next(source).flatten()
    assert torch.equal(first, next(again).flatten())
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert (first.abs() > 3).sum() == pytest.approx(0.0027 * len(first), rel=0.12)
    twins = first[:150_001], first[150_002:]  # each pair shares its random bits
    for a, b in [(first, second), twins, (twins[0] ** 2, twins[1] ** 2)]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("dynamics", "variance"),
    [(stochastic.Langevin(), 1 / (1 - 1.2 / 4)), (stochastic.Underdamped(0.2), 1.0)],
    ids=["langevin", "underdamped"],
)
def test_the_stationary_variance_on_a_normal(dynamics, variance):
    x = torch.zeros(1, 40_000)
    for _ in range(60):
        x = dynamics(x, -x, torch.randn_like(x), Metric(torch.ones_like(x)), 1.2)
    assert x.var() == pytest.approx(variance, rel=0.02)


@pytest.mark.parametrize(("steps", "draws", "cycles"), [(1000, 10, 10), (997, 23, 4), (6, 6, 4)])
def test_cycles_keep_distinct_draws_where_steps_are_short(steps, draws, cycles):
    schedule = StepSizes.cyclical(50, steps, draws, cycles)
    assert len(set(schedule.kept)) == draws
    assert schedule.kept.min() >= 50
    assert schedule.kept.max() == len(schedule.shares) - 1
    assert (schedule.shares == 1).sum() == cycles
    assert steps == draws or schedule.shares[schedule.kept].max() < 0.25


def test_decaying_steps_keep_draws_in_proportion_to_their_size():
    schedule = StepSizes.polynomial(100, 10_000, 20, offset=10, decay=0.7)
    gaps = np.diff(schedule.shares.cumsum()[schedule.kept])
    assert gaps == pytest.approx(gaps.mean(), rel=0.02)


@pytest.mark.parametrize(("noise", "expected"), [(0, 1.5 / 400), (100, 4 * 0.5 / 100**2)])
def test_the_step_is_limited_by_curvature_or_by_noise(noise, expected):
    curvature = torch.cat([torch.ones(499), torch.tensor([400.0])])

    def batches():
        while True:
            yield noise * torch.randn(500)

    x, target = (
        torch.zeros(2, 500),
        NoisyDensity(batches(), lambda x, error: error - curvature * x, None, curvature, 0.5),
    )
    size = stochastic.largest_step(target, x, Metric(x + 1), 1.5, randomness.seeded(0))
    assert size.tolist() == pytest.approx([expected] * 2, rel=0.15)


def test_a_diverging_chain_is_put_back_with_a_shorter_step():
    def assess(x):
        log_density = -0.5 * x.square().sum(1).double()
        return log_density, log_density / 100

    target = NoisyDensity(repeat(None), lambda x, _: -x, assess, torch.ones(2), 1)
    chains = stochastic.sample(
        stochastic.Langevin(),
        target,
        torch.zeros(3, 2),
        StepSizes.polynomial(1, 1000, 10, 1, 0),
        preconditioned=False,
        step_size=20,
        generator=randomness.seeded(0),
        advance=abs,
    )
    assert chains.draws.abs().max() < 10
    assert chains.step_size.tolist() == [2.5] * 3
    assert chains.divergent.tolist() == [0.3] * 3
