"""Small problems and networks that many tests share."""

import math
from itertools import pairwise

import torch
from torch import nn

import dubiety
from dubiety import likelihoods, priors
from dubiety.data import as_data
from dubiety.methods import MCLMC
from dubiety.model import Model

BRIEF = MCLMC(chains=2, warmup=160, draws=10, thinning=8)


def mlp(*widths, activation=nn.Tanh, bias=True):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b, bias), activation())]
    return nn.Sequential(*layers[:-1])


def sine(rows, noise=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 6 * torch.rand(rows, 1, generator=generator) - 3
    return x, x[:, 0].sin() + noise * torch.randn(rows, generator=generator)


def model_of(net, x, y, likelihood="gaussian", prior="auto", **options):
    data = as_data((x, y), 0)
    return Model.build(net, data, likelihoods.resolve(likelihood), priors.resolve(prior), **options)


class LinearProblem:
    """Correlated linear regression in float64, with its posterior over (weights, bias)."""

    def __init__(self, rows=40, inputs=3, noise=0.5, prior_std=2.0):
        generator = torch.Generator().manual_seed(1)
        draws = torch.randn(rows, inputs + 2, generator=generator, dtype=torch.float64)
        self.x = (draws[:, :inputs] + 1.5 * draws[:, -1:]) * torch.arange(1, inputs + 1) + 0.5
        self.y = self.x @ torch.linspace(-1, 2, inputs).double() + 1 + noise * draws[:, -2]
        self.net = nn.Linear(inputs, 1).double()
        self.likelihood, self.prior = likelihoods.Gaussian(std=noise), priors.Normal(prior_std)
        self.design = torch.cat([self.x, torch.ones(rows, 1)], 1)
        self.precision = (
            self.design.T @ self.design / noise**2 + torch.eye(inputs + 1) / prior_std**2
        )
        self.covariance = self.precision.inverse()
        self.mean = self.covariance @ self.design.T @ self.y / noise**2
        marginal = prior_std**2 * self.design @ self.design.T + noise**2 * torch.eye(rows)
        fit = self.y @ torch.linalg.solve(marginal, self.y)
        self.log_evidence = -0.5 * float(fit + marginal.logdet() + rows * math.log(2 * math.pi))

    def fit(self, method, **options):
        data = (self.x, self.y)
        return dubiety.fit(
            self.net, data, self.likelihood, method=method, prior=self.prior, **options
        )

    def whitened(self, posterior, n):
        """Draws that are standard normal if `posterior` is the true one."""
        drawn = posterior.sample_weights(n)
        weights = torch.cat([drawn["weight"][:, 0], drawn["bias"]], 1)
        return (weights - self.mean) @ torch.linalg.cholesky(self.precision)
