import numpy as np
import pytest
import torch
from support import mlp, resumes_exactly
from torch import nn

import dubiety
from dubiety.data import Data
from dubiety.likelihoods import Categorical, Gaussian, StudentT
from dubiety.model import compiled_joint
from dubiety.model.build import build_model
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods.mixture import Mixture
from dubiety.priors import Hierarchical
from dubiety.sampling.rounds import Sampler

MIXTURE = Mixture(Transform(), Support(), (-1.0, 1.0), (0.0, -0.5), (0.0, 0.0))


def line(rows, noise, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 3, generator=generator)
    return x, x @ torch.tensor([0.7, -0.5, 0.2]) + noise * torch.randn(rows, generator=generator)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [(StudentT(heteroscedastic=True), 2), (Categorical(), 3), (MIXTURE, 8)],
    ids=["t", "classes", "mixture"],
)
def test_the_batches_gradients_add_up_to_that_of_the_log_joint(likelihood, outputs):
    (x, y), generator = line(150, 0.3), torch.Generator().manual_seed(0)
    y = torch.arange(150) % 3 if likelihood.has_classes else y
    rows = Data(x, y, weight=torch.rand(150, generator=generator))
    model = build_model(mlp(3, 5, outputs), rows, likelihood, Hierarchical(groups=(0, 1, 1)))
    batches = compiled_joint.Batches.of(model, 64, np.random.default_rng(0))
    (joint,) = compiled_joint.joints(model, batches, 1)
    state = torch.randn(1, model.network.size + joint.hyperprior.shape[1], generator=generator) / 2
    part, (total, precision, mode) = np.zeros_like(state.numpy()), np.zeros((3, state.numel()), "f")
    for batch in range(3):
        compiled_joint.likelihood_gradient(
            joint, batches, batch, state.numpy(), part, precision, mode
        )
        total += part[0]
    compiled_joint.prior_precision(joint, state.numpy(), precision)
    total += precision * (mode - state.numpy()[0])
    np.testing.assert_allclose(total, model.gradient(state)[0], rtol=1e-3, atol=1e-3)


def test_the_compiled_categorical_is_the_log_softmax():
    f, y, weight = 5 * torch.randn(2, 40, 4), torch.arange(40.0)[:, None] % 4, torch.rand(40)
    likelihood, h = Categorical(), torch.zeros(2, 0)
    value, by_f, _ = likelihood.value_and_gradient(f, y, h, weight)
    torch.testing.assert_close(value.float(), likelihood.log_prob(f, y, h) @ weight)
    torch.testing.assert_close(by_f, likelihood.gradient(f, y, h, weight)[0])


@pytest.mark.parametrize("rows", [100, 3000])
def test_draws_have_the_moments_of_a_linear_regressions_posterior(rows):
    x, y = line(rows, 0.5)
    prior = Hierarchical(shape=1e6, groups=(0, 0, 0))  # as good as normal, of variance 1 / 3
    model = build_model(nn.Linear(3, 1, bias=False), Data(x, y), Gaussian(std=0.5), prior)
    draws = Sampler(model, 4, 0).round(60_000, 200).flatten(0, 1).double()
    x, scale = x.double(), model.predictor.units.targets.scale
    covariance = torch.linalg.inv(x.T @ x * (scale / 0.5) ** 2 + 3 * torch.eye(3))
    mean, std = covariance @ x.T @ y.double() * scale / 0.25, covariance.diagonal().sqrt()
    assert ((draws.mean(0) - mean).abs() < 0.2 * std).all()
    torch.testing.assert_close(draws.std(0), std, rtol=0.15, atol=0)


def fitted(x, y, **options):
    prior = Hierarchical(groups=(0, 1, 2))
    return dubiety.fit(mlp(3, 12, 12, 1), (x, y), "gaussian", prior=prior, **options)


def test_a_clean_problem_gets_more_rounds_than_a_noisy_one():
    x, y = line(1000, 1.0)
    clean = (3 * x[:, 0]).sin() * x[:, 1] + y / 500
    noisy, long = (fitted(x, t).notes["sampling"].split("scores")[1].count(",") for t in (y, clean))
    assert noisy == 1
    assert long > 2


def test_the_number_of_threads_does_not_change_the_result():
    found, threads = [], torch.get_num_threads()
    for count in (1, 2):
        torch.set_num_threads(count)
        found.append(fitted(*line(300, 0.3), effort="quick").states)
    torch.set_num_threads(threads)
    assert torch.equal(*found)


def test_a_fit_resumes_exactly(monkeypatch, tmp_path):
    (x, y), prior = line(300, 0.3), Hierarchical(groups=(0, 1, 2))
    resumes_exactly(monkeypatch, tmp_path, mlp(3, 6, 1), (x, y), "gaussian", x, prior=prior)


def test_groups_must_match_the_inputs():
    with pytest.raises(dubiety.DubietyError, match="2 entries, for 3 inputs"):
        dubiety.fit(mlp(3, 6, 1), line(20, 1), "gaussian", prior=Hierarchical(groups=(0, 1)))
