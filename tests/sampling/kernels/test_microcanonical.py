import pytest
import torch

from dubiety.sampling.kernels import microcanonical
from dubiety.sampling.kernels.microcanonical import Particle, trajectory


class Normal:
    def __init__(self, std):
        self.std = torch.as_tensor(std, dtype=torch.float64)

    def gradient(self, x):
        return -x / self.std**2

    def log_joint(self, x):
        return -0.5 * (x / self.std).square().sum(1), self.gradient(x)


def particle(target):
    x, u = torch.randn(2, 3, len(target.std), dtype=torch.float64)
    return Particle(x, u / u.norm(dim=1, keepdim=True), *target.log_joint(x))


def run(target, chains=16, **options):
    start = torch.zeros(chains, len(target.std), dtype=torch.float64)
    settings = {"warmup": 1600, "draws": 500, "thinning": 8, "tolerance": 1e-4} | options
    generator = torch.Generator().manual_seed(0)
    return microcanonical.sample(target, start, **settings, generator=generator, advance=id)


def test_energy_error_is_of_second_order():
    target = Normal([1, 2, 0.5, 1, 3])
    start, scale = particle(target), 0.5 + torch.rand(3, 5)
    coarse, fine = (
        trajectory(target, start, torch.full((3, 1), 1 / n).double(), scale, n)[1] for n in (32, 64)
    )
    torch.testing.assert_close(coarse / fine, torch.full_like(fine, 4), rtol=0.02, atol=0)


def test_trajectories_are_reversible_and_keep_unit_speed():
    target = Normal([1, 2, 0.5])
    start, step, scale = particle(target), torch.full((3, 1), 0.2).double(), torch.ones(3, 3)
    end, error = trajectory(target, start, step, scale)
    back, back_error = trajectory(target, end._replace(direction=-end.direction), step, scale)
    torch.testing.assert_close(end.direction.norm(dim=1), torch.ones(3).double())
    torch.testing.assert_close((back.position, back_error), (start.position, -error))


def test_other_devices_take_the_same_trajectory(monkeypatch):
    target = Normal([1, 2, 0.5])
    arguments = (
        target,
        particle(target),
        torch.full((3, 1), 0.2).double(),
        torch.rand(3, 3).double(),
    )
    expected = trajectory(*arguments)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(trajectory(*arguments), expected)


@pytest.mark.parametrize("std", [[3.0], [1, 1], torch.logspace(-3, 2, 30).tolist()], ids=len)
def test_it_tunes_itself_to_any_scale(std):
    target = Normal(std)
    chains = run(target)
    draws = chains.draws.flatten(0, 1) / target.std
    assert draws.mean(0).abs().max() < 0.08
    assert (draws.std(0) - 1).abs().max() < 0.06
    assert chains.divergent.max() < 0.01


def test_tuning_is_frozen_while_draws_are_kept(monkeypatch):
    seen, transition = [], microcanonical.transition
    monkeypatch.setattr(
        microcanonical, "transition", lambda *a: seen.append(a[3]) or transition(*a)
    )
    run(Normal([1, 2]), warmup=80, draws=5)
    assert len({id(tuning) for tuning in seen[:10]}) == 10
    assert len({id(tuning) for tuning in seen[10:]}) == 1


def test_a_chain_never_moves_to_where_the_density_is_undefined():
    class Walled(Normal):
        def log_joint(self, x):
            value, gradient = super().log_joint(x)
            return value.where(x[:, 0] < 1.5, torch.nan), gradient

    chains = run(Walled([1, 1, 1]), warmup=400, draws=100)
    assert chains.draws[..., 0].max() < 1.5
    assert chains.divergent.max() > 0
