import re
import warnings

import pytest
import torch
from support import LinearProblem, mlp, model_of, sine

import dubiety
from dubiety import likelihoods
from dubiety.methods import HMC
from dubiety.sampling.diagnostics import Diagnostics, SamplingWarning
from dubiety.sampling.kernels.density import Chains


def judged(draws, local=False, divergent=0.0):
    """Diagnostics of made-up draws of a line's slope and intercept, with a noise of 1."""
    x, y = sine(20)
    model = model_of(torch.nn.Linear(1, 1), x, y, likelihoods.Gaussian(std=1.0), pretrained=True)
    each = torch.ones(draws.shape[1])
    chains = Chains(draws, -draws.square().sum(2).double(), each, divergent * each, 0.8 * each)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = Diagnostics.of(model, chains, local=local)
    assert [w.category for w in caught] == [SamplingWarning] * (not found.healthy)
    return found


@pytest.mark.parametrize("chains", [1, 4])
def test_independent_draws_are_healthy(chains):
    found = judged(torch.randn(2000 // chains, chains, 2))
    assert found.healthy
    assert max(found.rhat.values()) < 1.01
    assert list(found.ess.values()) == pytest.approx([2000] * 2, rel=0.3)
    assert "acceptance   80%" in repr(found)


def test_repeated_draws_count_once():
    found = judged(torch.randn(200, 4, 2).repeat_interleave(5, 0))
    assert found.ess["predictions"] == pytest.approx(800, rel=0.25)


def test_local_chains_may_disagree_if_their_pool_is_stable():
    draws = 0.02 * torch.randn(100, 6, 2) + 0.2 * torch.randn(6, 2)
    assert "chains disagree" in judged(draws).verdict
    assert judged(draws, local=True).healthy
    draws[:, 0] += 10
    assert "change with the seed" in judged(draws, local=True).verdict


def test_drift_is_instability_too():
    draws = torch.linspace(0, 3, 50)[:, None, None] + 0.01 * torch.randn(50, 6, 2)
    assert (
        judged(draws, local=True).instability > 10 * judged(draws[:1] + 0 * draws, True).instability
    )


@pytest.mark.parametrize(
    ("draws", "divergent", "words"),
    [
        (lambda: torch.randn(500, 4, 2), 0.05, "5% of its moves diverged.*Raise acceptance"),
        (lambda: torch.randn(3, 4, 2), 0, "too few draws"),
        (lambda: torch.ones(50, 4, 2), 0, "R-hat is inf"),
        (lambda: torch.randn(10, 1, 2).repeat(2, 2, 1), 0, "worth only .* independent"),
    ],
)
def test_each_problem_is_named(draws, divergent, words):
    assert re.search(words, judged(draws(), divergent=divergent).verdict)


def test_a_short_run_warns_and_says_so_after_loading(tmp_path):
    net, method = mlp(1, 8, 1), HMC(warmup=10, draws=10, max_steps=2)
    with pytest.warns(SamplingWarning, match="cannot be trusted.*thorough"):
        posterior = dubiety.fit(net, sine(40), "gaussian", method=method, effort="quick")
    posterior.save(tmp_path / "net.dub")
    loaded = dubiety.load(tmp_path / "net.dub", net)
    assert "not to be trusted" in loaded.summary()
    assert loaded.diagnostics.rhat == posterior.diagnostics.rhat


def test_exports_to_arviz_in_the_users_units():
    problem = LinearProblem()
    data, method = (problem.x, 100 * problem.y), HMC(chains=3, warmup=60, draws=50)
    posterior = dubiety.fit(problem.net, data, "student_t", method=method)
    tree = posterior.to_arviz()
    assert tree.posterior["weight"].shape == (3, 50, 1, 3)
    assert tree.sample_stats["lp"].shape == tree.posterior["noise_df"].shape == (3, 50)
    assert tree.posterior["weight"].values.mean((0, 1, 2)) == pytest.approx([-100, 50, 200], abs=15)
    assert float(tree.posterior["noise_scale"].mean()) == pytest.approx(50, rel=0.3)
