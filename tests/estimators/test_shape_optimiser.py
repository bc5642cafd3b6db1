"""The small fits that choose a target's shape."""

import numpy as np
import torch
from mixtures import made
from scipy import optimize, special, stats

from dubiety.data import Data
from dubiety.estimators.shape import optimiser
from dubiety.estimators.shape.trials import normal_scores
from dubiety.model.likelihoods.mixture import Mixture


def test_the_minimum_of_a_curved_valley():
    def loss(x):
        return optimize.rosen(x) / 10, optimize.rosen_der(x) / 10

    np.testing.assert_allclose(optimiser.minimised(loss, np.zeros(2)), 1, atol=0.03)


def test_a_step_to_where_the_loss_is_undefined_is_shortened():
    def loss(x):
        return (50 * (x[0] - 0.1) ** 2 if x[0] < 0.2 else np.nan), 100 * (x - 0.1)

    np.testing.assert_allclose(optimiser.minimised(loss, np.zeros(1)), 0.1, atol=1e-3)


def test_the_kernel_and_torch_give_one_density(monkeypatch):
    likelihood, f, h = made("capped", 3, 50, draws=2)
    y = likelihood.encode(Data(f[0], likelihood.given(f, h).sample(1, [0])[0]))
    arguments = (likelihood, y, torch.rand(50), likelihood.width)
    outputs, levels = f[:1].mT.float().contiguous().numpy(), h[:, None].float().numpy()
    compiled = optimiser.density(*arguments)
    monkeypatch.setattr(Mixture, "normal_prior", lambda _: None)
    plain = optimiser.density(*arguments)
    constant = plain(outputs, levels[0])[1] - compiled(outputs, levels[0])[1]
    fit, prior, *gradients = compiled(outputs, levels[1])
    expected = plain(outputs, levels[1])
    for ours, theirs in zip((fit, prior + constant, *gradients), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_ties_share_a_normal_score():
    values = torch.randn(100).double().round()
    expected = special.ndtri((stats.rankdata(values) - 0.5) / 100)
    np.testing.assert_allclose(normal_scores(values), expected)
