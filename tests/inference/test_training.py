import pytest
import torch
from support import mlp, model_of, sine

from dubiety import likelihoods
from dubiety.inference import training
from dubiety.inference.hyperparameters import fitted_hyperparameters
from dubiety.runtime import randomness


class Steepest:
    resumable = ()

    def __init__(self):
        self.shares = []

    def update(self, position, gradient, step, share):
        position.add_(gradient, alpha=0.1 * share)
        self.shares.append(share)


@torch.no_grad()
def test_a_rule_cools_down_and_stops_soon_after_a_plateau():
    model, rule, done = model_of(mlp(1, 1), *sine(10)), Steepest(), []
    until = training.Plateau(lambda x: -float((x - 3).square().sum()), every=10, tolerance=1e-6)
    settings = (training.Plan(10_000, 10), randomness.seeded(0), done.append)
    end = training.ascend(
        model, lambda x, *_: 3 - x, torch.zeros(1, 2), rule, *settings, until=until
    )
    torch.testing.assert_close(end, torch.full((1, 2), 3.0))
    assert len(rule.shares) < 200
    assert rule.shares[-1] < 0.03
    assert sum(done) == 10_000


def test_the_solver_finds_the_weighted_root_mean_square():
    y, weight = torch.randn(4000, 2) * torch.tensor([0.1, 3.0]), 2 * torch.rand(4000)
    likelihood, f = likelihoods.Gaussian().bind(y, torch.ones(2)), torch.zeros(1, 4000, 2)
    h = fitted_hyperparameters(likelihood, f, y, weight, start=torch.ones(1, 2))
    expected = (weight @ y.square() / weight.sum()).sqrt()
    assert likelihood.given(f, h).scale.flatten().tolist() == pytest.approx(expected, rel=2e-3)
