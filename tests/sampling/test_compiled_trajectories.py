import pytest
import torch
from support import mlp
from torch import nn

from dubiety.data import Data
from dubiety.likelihoods import Categorical, Gaussian, Poisson, StudentT
from dubiety.model import compiled_density
from dubiety.model.build import build_model
from dubiety.model.compiled_density import CompiledJoint, quickest
from dubiety.priors import Hierarchical, Normal
from dubiety.runtime import randomness
from dubiety.sampling.kernels.hamiltonian import Point, leapfrog
from dubiety.sampling.kernels.metric import Metric
from dubiety.sampling.kernels.no_u_turn import NoUTurn

CHAINS = 7


def problem(likelihood, prior, outputs=1, threads=1):
    """A model of weighted rows, which is compiled in three batches, and points of it."""
    torch.manual_seed(0)
    x = torch.randn(150, 3)
    y = torch.arange(150) % 3 if likelihood.has_classes else x[:, 0] + torch.randn(150)
    model = build_model(mlp(3, 5, outputs), Data(x, y, weight=torch.rand(150)), likelihood, prior)
    states = torch.randn(CHAINS, model.network.size + model.likelihood.normal_prior().shape[1]) / 3
    return model, CompiledJoint(model, 64, threads), Point(states, *model.log_joint(states))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    "parts",
    [
        (Gaussian(), Hierarchical()),
        (Gaussian(std=2.0), Normal(0.5)),
        (StudentT(heteroscedastic=True), Hierarchical(groups=(0, 1, 1)), 2),
        pytest.param((Categorical(), Normal(), 3), marks=pytest.mark.slow),
    ],
    ids=["normal", "fixed", "t", "classes"],
)
def test_compiled_leapfrog_steps_are_those_of_torch(parts, dense):
    model, compiled, start = problem(*parts)
    momentum = torch.randn_like(start.position)
    step = Metric(0.005 * torch.randn(CHAINS, *[momentum.shape[1]] * (1 + dense)))
    found, expected = (leapfrog(target, start, momentum, step, 4) for target in (compiled, model))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-3)
    assert found[0].log_density.dtype == torch.float64


def test_a_compiled_tree_is_that_of_torch_where_chains_turn_diverge_or_run_out():
    model, compiled, start = problem(Gaussian(), Hierarchical())
    sizes = torch.tensor([1e-3, 0.03, 0.04, 0.05, 0.06, 3, 1e30])
    step, steps = Metric(torch.ones_like(start.position)).scaled(sizes), set()
    for seed in range(4):
        found, expected = (
            NoUTurn(0.8, 64, length=32)(target, start, step, randomness.seeded(seed), False)
            for target in (compiled, model)
        )
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
        assert found[1].divergent[[0, -2, -1]].tolist() == [False, True, True]
        steps.add(found[1].steps)
    assert len(steps) > 1


def test_threads_do_not_change_a_transition(monkeypatch):
    monkeypatch.setattr(compiled_density, "_PARALLEL_WORK", 0)
    found = []
    for threads in (1, 3):
        _, compiled, start = problem(Gaussian(), Hierarchical(), threads=threads)
        step = Metric(torch.full_like(start.position, 0.02))
        found.append(NoUTurn(0.8, 64)(compiled, start, step, randomness.seeded(0), False))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_states_of_another_model_do_not_reach_the_kernel():
    _, compiled, start = problem(Gaussian(), Hierarchical())
    for states in (start.position[:, 1:], start.position.double()):
        with pytest.raises(ValueError, match="do not suit"):
            leapfrog(compiled, Point(states, start.log_density, states), states, Metric(states), 1)


def test_only_a_model_that_gains_is_compiled():
    def is_compiled(net, x, likelihood):
        model = build_model(net, Data(x, torch.arange(40.0) % 3), likelihood, Normal())
        return quickest(model, CHAINS) is not model

    x = torch.randn(40, 60)
    assert is_compiled(mlp(60, 2, 1), x, Gaussian())
    assert not is_compiled(mlp(60, 2, 1), x * (x > 2), Gaussian())  # the kernel skips its zeros
    assert not is_compiled(mlp(60, 2, 1), x, Poisson())
    assert not is_compiled(nn.Sequential(nn.LayerNorm(60), nn.Linear(60, 1)), x, Gaussian())
