"""What hmc, nuts, mala, sgld and sghmc promise."""

import pytest
import torch
from scipy import stats
from support import LinearProblem, mlp, sine
from torch import nn

import dubiety
from dubiety import likelihoods, priors
from dubiety.methods import HMC, MALA, NUTS, SGHMC, SGLD
from dubiety.runtime import budget
from dubiety.sampling import chains
from dubiety.sampling.diagnostics import SamplingWarning
from dubiety.sampling.kernels import stochastic


def recovers(method, margin):
    problem = LinearProblem(rows=200)
    posterior = problem.fit(method)
    z = problem.whitened(posterior, posterior.states[..., 0].numel())
    assert z.mean(0).abs().max() < margin
    assert (z.T.cov() - torch.eye(4)).abs().max() < margin
    assert posterior.diagnostics.healthy


@pytest.mark.parametrize(
    "method",
    [
        NUTS(chains=16, warmup=80, draws=80),
        HMC(chains=16, warmup=100, draws=120),
        MALA(chains=16, warmup=300, draws=150, thinning=3),
        SGLD(chains=32, epochs=400, batch_size=40),
        SGHMC(chains=32, epochs=400, batch_size=40),
    ],
    ids=lambda method: method.name,
)
def test_recovers_correlated_linear_regression(method):
    recovers(method, 0.17)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        NUTS(chains=32),
        HMC(chains=32),
        MALA(chains=32),
        SGLD(chains=128, batch_size=20),
        SGHMC(chains=128, batch_size=20),
    ],
    ids=lambda method: method.name,
)
def test_recovers_it_closely(method):
    recovers(method, 0.06)


@pytest.mark.parametrize("kind", [NUTS, HMC])
def test_samples_the_noise_level_in_raw_units(kind):
    """With flat weights and a flat log noise, the variance is a scaled inverse chi-square."""

    class LogFlat:
        def log_prob(self, scale):
            return -scale.log()

    x = 100 + 15 * torch.randn(14, 1).double()
    y = 30 + 0.5 * x + 18 * torch.randn(14, 1)
    likelihood, method = (
        likelihoods.Gaussian(noise_prior=LogFlat()),
        kind(chains=12, warmup=150, draws=100),
    )
    net = nn.Linear(1, 1).double()
    posterior = dubiety.fit(net, (x, y), likelihood, prior=priors.Flat(), method=method)
    misfit = torch.linalg.lstsq(torch.cat([x, x**0], 1), y, driver="gelsd").residuals.item()
    drawn = misfit / posterior.to_arviz().posterior["noise_scale"].values.flatten() ** 2
    assert stats.kstest(drawn, stats.chi2(12).cdf).statistic < 0.07


class Squared(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.w**2 * x


@pytest.mark.parametrize(
    "method",
    [SGLD(chains=4, epochs=100), pytest.param("sgld", marks=pytest.mark.slow)],
    ids=["short", "default"],
)
def test_sgld_finds_both_modes(method):
    x = torch.randn(200, 1)
    data, noise = (x, 4 * x + 0.5 * torch.randn(200, 1)), likelihoods.Gaussian(std=0.5)
    w = dubiety.fit(Squared(), data, noise, method=method).sample_weights(1000)["w"]
    assert (w.abs() - 2).abs().max() < 0.1
    assert 0.3 < (w > 0).float().mean() < 0.7


def test_welling_and_teh_is_the_papers_update(monkeypatch):
    problem, (a, b, gamma) = LinearProblem(), (1e-4, 3.0, 0.55)
    noise = torch.randn(6, 1, 4).double()
    monkeypatch.setattr(stochastic, "Normals", lambda *_: iter(noise.clone()))
    batches = [slice(0, 10), slice(20, 30)] * 3
    monkeypatch.setattr("dubiety.data.Data.batches", lambda data, *_: (data[s] for s in batches))
    method = SGLD.welling_teh(a, b, gamma, chains=1, warmup=2, epochs=1, batch_size=10, draws=1)
    found = problem.fit(method, pretrained=True).states[0, 0]
    w = torch.cat([problem.net.weight[0], problem.net.bias]).detach()
    for t, rows in enumerate(batches):
        step, design = a * (b + t) ** -gamma, problem.design[rows]
        pull = -w / 2**2 + 40 / 10 * design.T @ (problem.y[rows] - design @ w) / 0.5**2
        w = w + step / 2 * pull + step**0.5 * noise[t, 0]
    torch.testing.assert_close(found, w)


def test_a_step_that_is_too_large_is_cut_and_reported():
    method = SGLD(step_size=1.0, preconditioned=False, chains=2, epochs=600)
    with pytest.warns(SamplingWarning, match="diverged at step_size=1.*Leave it unset"):
        posterior = LinearProblem().fit(method)
    assert posterior.states.isfinite().all()


def test_default_draws_fit_the_budget_and_too_many_are_refused(monkeypatch):
    monkeypatch.setattr(chains, "_DRAW_BYTES", 10_000)
    posterior = dubiety.fit(mlp(1, 20, 1), sine(30), "gaussian", method=SGLD(chains=4, epochs=50))
    assert 8000 < posterior.states[..., :-1].nbytes <= 10_000
    for method in (NUTS(draws=budget.LIMIT_BYTES), SGHMC(draws=budget.LIMIT_BYTES)):
        with pytest.raises(MemoryError, match="fewer draws"):
            dubiety.fit(mlp(1, 20, 1), sine(30), "gaussian", method=method)


@pytest.mark.parametrize(
    "method",
    [NUTS(chains=2, warmup=10, draws=6, max_steps=4), SGHMC(chains=2, epochs=60)],
    ids=lambda method: method.name,
)
def test_classifies_with_batch_norm(method):
    net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.randn(100, 2)
    y = (x[:, 0] > 0).long()
    p = dubiety.fit(net, (x, y), "categorical", method=method, effort="quick").predict(x)
    assert (p.probs.argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: NUTS(acceptance=1), "below 1"),
        (lambda: HMC(max_steps=0), "max_steps"),
        (lambda: MALA(thinning=0), "thinning"),
        (lambda: SGLD(step_size=-1), "step_size"),
        (lambda: SGLD(decay=0.5, cycles=3), "cycles"),
        (lambda: SGHMC(friction=2), "friction"),
    ],
)
def test_bad_options_are_refused(make, cause):
    with pytest.raises(dubiety.DubietyError, match=cause):
        make()
