"""Small problems and networks that many tests share."""

import copy
import math
import random
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import nn

import dubiety
from dubiety.data import as_data
from dubiety.fitting import METHODS
from dubiety.methods import MCLMC
from dubiety.model import likelihoods, priors
from dubiety.model.build import build_model
from dubiety.runtime import checkpoints

BRIEF = MCLMC(chains=2, warmup=160, draws=10, thinning=8)


def short(name, **changes):
    """A short run, for the promises that do not depend on quality."""
    method = METHODS[name]()
    options = {"epochs": 20, "chains": 2, "warmup": 40, "draws": 6, "members": 3, "max_steps": 8}
    options |= changes
    return replace(
        method, **{key: options[key] for key in options.keys() & method.options().keys()}
    )


@contextmanager
def untouched(net):
    """A block after which `net`, and all global state, must be as they were."""

    def state():
        backends = torch.backends
        layers = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
            for m in net.modules()
        ]
        tensors = net.named_parameters(remove_duplicate=False)
        return (
            (layers, [(name, id(p), p.requires_grad, p.grad, p.dtype) for name, p in tensors]),
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
            (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
            (backends.mha.get_fastpath_enabled(), backends.cuda.flash_sdp_enabled()),
            (backends.cudnn.enabled, torch._C._len_torch_function_stack()),
        )

    before, values = state(), copy.deepcopy(net.state_dict())
    yield
    assert state() == before
    torch.testing.assert_close(net.state_dict(), values, rtol=0, atol=0)


def mlp(*widths, activation=nn.Tanh, bias=True):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b, bias), activation())]
    return nn.Sequential(*layers[:-1])


def sine(rows, noise=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 6 * torch.rand(rows, 1, generator=generator) - 3
    return x, x[:, 0].sin() + noise * torch.randn(rows, generator=generator)


def model_of(net, x, y, likelihood="gaussian", prior="auto", **options):
    data = as_data((x, y), 0)
    return build_model(net, data, likelihoods.resolve(likelihood), priors.resolve(prior), **options)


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

    def fit(self, method, data=None, **options):
        data = (self.x, self.y) if data is None else data
        return dubiety.fit(
            self.net, data, self.likelihood, method=method, prior=self.prior, **options
        )

    def whitened(self, posterior, n):
        """Draws that are standard normal if `posterior` is the true one."""
        drawn = posterior.sample_weights(n)
        weights = torch.cat([drawn["weight"][:, 0], drawn["bias"]], 1)
        return (weights - self.mean) @ torch.linalg.cholesky(self.precision)


def interrupted_at(monkeypatch, path, every, fit):
    """Fit, breaking off after `every` so many steps until it ends. Counts the runs and steps."""
    steps = 0

    def is_due(self, done):
        nonlocal steps
        steps += 1
        if steps % every == 0:
            raise KeyboardInterrupt
        return steps % every == every - 3

    monkeypatch.setattr(checkpoints.Checkpoint, "_is_due", is_due)
    for runs in range(1, 100):
        try:
            return fit(checkpoint=path), runs, steps
        except KeyboardInterrupt:
            continue
    raise AssertionError("It makes no progress.")


def resumes_exactly(monkeypatch, tmp_path, net, data, likelihood, x, **options):
    def fit(**more):
        return dubiety.fit(net, data, likelihood, effort="quick", **options, **more)

    with untouched(net):
        whole, _, steps = interrupted_at(monkeypatch, tmp_path / "a", 10**9, fit)
        broken, runs, _ = interrupted_at(monkeypatch, tmp_path / "b", max(5, steps // 5), fit)
    assert runs > 3
    expected = fit()
    for other in (whole, broken):
        assert torch.equal(other.sample_functions(x, 5), expected.sample_functions(x, 5))
        assert other.summary() == expected.summary()


def settings_table(rows, seed):
    """A line, plus an offset for each of 60 settings, which no smooth curve follows."""
    rng = np.random.default_rng(seed)
    setting, x = rng.integers(60, size=rows), rng.normal(size=rows)
    y = x + np.random.default_rng(99).normal(size=60)[setting] + rng.normal(0, 0.2, rows)
    return pd.DataFrame({"setting": setting / 10, "x": x, "side": rng.choice(["l", "r"], rows)}), y
