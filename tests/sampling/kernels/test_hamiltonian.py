import pytest
import torch

from dubiety.runtime import randomness
from dubiety.sampling.kernels import adaptation, metric
from dubiety.sampling.kernels.hamiltonian import Metropolis, Point, energy, leapfrog
from dubiety.sampling.kernels.metric import Metric, Spread
from dubiety.sampling.kernels.no_u_turn import NoUTurn


class LogGamma:
    """Logs of Gamma(2) variables, times `scale`: skewed, with known moments."""

    mean, variance = 0.42278, 0.64493

    def __init__(self, scale):
        self.scale = torch.tensor(scale, dtype=torch.float64)

    def gradient(self, x):
        return (2 - (x / self.scale).exp()) / self.scale

    def log_joint(self, x):
        return (2 * x / self.scale - (x / self.scale).exp()).sum(1), self.gradient(x)

    def exact(self, n):
        return (
            torch.distributions.Gamma(torch.full_like(self.scale, 2), 1).sample((n,)).log()
            * self.scale
        )


@pytest.mark.parametrize("dense", [False, True])
def test_leapfrog_is_reversible_and_of_second_order(dense):
    target = LogGamma([1, 2, 0.5])
    x, momentum = target.exact(5), torch.randn(5, 3).double()
    start = Point(x, *target.log_joint(x))
    factor = 1 + torch.rand(5, *[3] * (1 + dense)).double()
    errors = []
    for steps in (40, 80):
        step = Metric(factor).scaled(torch.full((5,), 0.2 / steps))
        end, last = leapfrog(target, start, momentum, step, steps)
        back, first = leapfrog(target, end, -last, step, steps)
        torch.testing.assert_close((back.position, -first), (x, momentum))
        errors.append(energy(end, last) - energy(start, momentum))
    assert (errors[0] / errors[1]).tolist() == pytest.approx([4] * 5, rel=0.02)


@pytest.mark.parametrize(
    ("kernel", "size"),
    [
        (Metropolis(0.6, 1), 1.0),
        (Metropolis(0.8, 6), 0.8),
        (NoUTurn(0.8, 16), 0.8),
        (NoUTurn(0.8, 24, length=48), 0.6),
    ],
    ids=["mala", "hmc", "nuts", "nuts with a stride"],
)
def test_a_kernel_keeps_the_target_even_with_crude_steps(kernel, size):
    target, generator = LogGamma([1, 3]), randomness.seeded(0)
    x = target.exact(20_000)
    point = Point(x, *target.log_joint(x))
    for _ in range(6):
        point, record = kernel(target, point, Metric(torch.full_like(x, size)), generator, False)
    assert 0.5 < record.acceptance.mean() < 0.97
    assert (point.position != x).double().mean() > 0.95
    z = point.position / target.scale
    assert z.mean(0).tolist() == pytest.approx([target.mean] * 2, abs=0.02)
    assert z.var(0).tolist() == pytest.approx([target.variance] * 2, abs=0.025)


@pytest.mark.parametrize("size", [3, 80], ids=["dense", "diagonal"])
def test_the_metric_finds_a_normals_covariance_from_a_corner_of_it(size):
    scale = 0.5 + torch.rand(size).double()
    covariance = torch.outer(scale, scale) * (torch.eye(size) + 2 * (size == 3))
    x = 5 + 1e-3 * torch.randn(300, 1, size).double()
    gradient = -x @ covariance.inverse()
    positions, gradients = Spread(x[0]), Spread(gradient[0])
    for pair in zip(x, gradient, strict=True):
        positions.add(pair[0])
        gradients.add(pair[1])
    factor = metric.matched(positions, gradients, Metric(torch.ones_like(x[0]))).factor[0]
    found = factor @ factor.T if size == 3 else factor.square().diag()
    torch.testing.assert_close(found, covariance, rtol=0.02, atol=1e-9)


def test_a_chain_that_has_not_moved_keeps_a_usable_metric():
    still = Spread(torch.ones(2, 3))
    for _ in range(10):
        still.add(torch.ones(2, 3))
    factor = metric.matched(still, still, Metric(torch.full((2, 3), 0.5))).factor
    torch.testing.assert_close(factor, 0.5 * torch.eye(3).expand(2, 3, 3))


@pytest.mark.parametrize("warmup", [1, 3, 17, 100, 12_345])
def test_windows_fill_the_warm_up(warmup):
    assert sum(adaptation.windows(warmup)) == warmup


@pytest.mark.parametrize("kernel", [Metropolis(0.8, 8, 64), NoUTurn(0.8, 64)], ids=["hmc", "nuts"])
def test_tuning_copes_with_scales_a_million_apart(kernel):
    target = LogGamma([1e-3, 1, 1e3])
    lengths = {"warmup": 150, "draws": 60, "thinning": 1}
    chains = adaptation.sample(
        kernel, target, target.exact(16), **lengths, generator=randomness.seeded(0), advance=abs
    )
    z = (chains.draws / target.scale).flatten(0, 1)
    assert z.var(0).tolist() == pytest.approx([target.variance] * 3, rel=0.25)
    assert chains.acceptance.mean() == pytest.approx(0.8, abs=0.07)
    assert chains.steps < 20
