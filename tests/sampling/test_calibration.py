"""Simulation-based calibration (Talts et al. 2018) on a tiny network.

Weights are drawn from the prior and targets from the likelihood. If the sampler is right, the
rank of any true quantity among its draws is uniform. The data sets run together, a chain each.
"""

import pytest
import torch
from scipy import stats
from support import mlp, model_of

from dubiety.model.priors import draws
from dubiety.runtime import randomness
from dubiety.sampling.kernels import adaptation
from dubiety.sampling.kernels.hamiltonian import Metropolis
from dubiety.sampling.kernels.no_u_turn import NoUTurn

TRIALS, DRAWS = 200, 19


class Trials:
    """The default model of a 1-3-1 tanh network, with its own targets for each chain."""

    def __init__(self, generator):
        self.x = torch.linspace(-2, 2, 8)[:, None]
        self.model = model_of(mlp(1, 3, 1), self.x, self.x, pretrained=True)
        self.truth = self.prior_draws(generator)
        family = self.family(self.truth, self.x)
        self.y = family.loc + family.scale * randomness.normal(family.loc, generator)

    def prior_draws(self, generator):
        weights = draws.draw(self.model.prior, TRIALS, self.model.network.weights, generator)
        return torch.cat([weights, -1 + 0.5 * randomness.normal(weights[:, :1], generator)], 1)

    def family(self, states, x):
        return self.model.likelihood.given(self.model.network.forward(states, x), states[:, -1:])

    def gradient(self, states):
        return self.log_joint(states)[1]

    def log_joint(self, states):
        f, pull = self.model.network.vjp(states, self.x)
        weights, h = states[:, :-1], states[:, -1]
        family = self.model.likelihood.given(f, h[:, None])
        z = (self.y - f) / family.scale
        gradient = pull(z / family.scale)
        self.model.prior.add_gradient(weights, gradient[:, :-1])
        gradient[:, -1] = (z.square() - 1).sum((1, 2)) - 4 * (h + 1)
        value = family.log_prob(self.y).sum((1, 2)) - 2 * (h + 1) ** 2
        return value + self.model.prior.log_prob(weights), gradient

    def quantities(self, states):
        """A prediction within the data and one beyond, the noise, the fit and the weights' size."""
        predictions = self.family(states, torch.tensor([[0.3], [4.0]])).loc[..., 0]
        fit = self.family(states, self.x).log_prob(self.y).sum(1)
        return torch.cat([predictions, states[:, -1:], fit, states[:, :-1].norm(dim=1)[:, None]], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "warmup", "thinning"),
    [
        (NoUTurn(0.9, 64), 150, 8),
        (Metropolis(0.9, 8, 128), 150, 8),
        (Metropolis(0.574, 1), 3000, 400),
    ],
    ids=["nuts", "hmc", "mala"],
)
@torch.no_grad()
def test_ranks_are_uniform(kernel, warmup, thinning):
    generator = randomness.seeded(0)
    trials = Trials(generator)
    lengths = {"warmup": warmup, "draws": DRAWS, "thinning": thinning}
    start = trials.prior_draws(generator)
    chains = adaptation.sample(kernel, trials, start, **lengths, generator=generator, advance=abs)
    truth = trials.quantities(trials.truth)
    ranks = sum(trials.quantities(states) < truth for states in chains.draws)
    p = [stats.chisquare((column // 2).bincount(minlength=10)).pvalue for column in ranks.T]
    print("p-values:", *(f"{value:.2f}" for value in p))
    assert min(p) > 0.002
