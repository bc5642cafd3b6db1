"""One MCLMC step of four chains, beside BlackJAX: the same integrator, log joint and data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from blackjax.mcmc.integrators import isokinetic_velocity_verlet

from benchmarks import harness, uci
from dubiety import likelihoods, priors
from dubiety.data import as_data
from dubiety.estimators.networks import dense_network
from dubiety.inference import starts
from dubiety.model.build import build_model
from dubiety.model.joint import Model
from dubiety.sampling.kernels import microcanonical

CHAINS, STEPS, STEP_SIZE = 4, 160, 0.01


def ours(model: Model, start: torch.Tensor) -> Callable[[], object]:
    generator, one = torch.Generator(), torch.ones(CHAINS, 1)
    tuning = microcanonical.Tuning(STEP_SIZE * one, torch.ones_like(start), 300 * one, 6e-3)
    direction = torch.nn.functional.normalize(torch.randn_like(start))
    first = microcanonical.Particle(start, direction, *model.log_joint(start))

    @torch.no_grad()
    def steps() -> None:
        particle, error = first, torch.zeros(CHAINS)
        for _ in range(STEPS // microcanonical.STEPS):
            particle, error = microcanonical.transition(model, particle, error, tuning, generator)

    return steps


def log_joint(model: Model, rows_last: bool) -> Callable[[jax.Array], jax.Array]:
    """Our default log joint in JAX, up to a constant."""
    x, y = (jnp.asarray(part.numpy()) for part in (model.data.x, model.data.y[:, 0]))
    slots, x_t = list(model.network.layout), jnp.array(x.T)

    def group(tensor: jax.Array, variance: float, axis: int | None = None) -> jax.Array:
        squares = (tensor**2).sum(axis)
        return -((1 + tensor.size / squares.size / 2) * jnp.log(variance + squares / 2)).sum()

    def density(state: jax.Array) -> jax.Array:
        w1, b1, w2, b2, w3, b3 = (state[slot.span].reshape(slot.shape) for slot in slots)
        if rows_last:
            h = jax.nn.relu(w2 @ jax.nn.relu(w1 @ x_t + b1[:, None]) + b2[:, None])
            mean, offset = w3 @ h + b3[:, None]
        else:
            mean, offset = (jax.nn.relu(jax.nn.relu(x @ w1.T + b1) @ w2.T + b2) @ w3.T + b3).T
        log_scale, df = state[-2] + 2 * jnp.tanh(offset / 2), 2 + jnp.exp(state[-1])
        z = (y - mean) * jnp.exp(-log_scale)
        constant = jax.lax.lgamma(df / 2 + 0.5) - jax.lax.lgamma(df / 2) - jnp.log(df) / 2
        fit = len(y) * constant - (log_scale + (df + 1) / 2 * jnp.log1p(z * z / df)).sum()
        prior = group(w1, 1 / x.shape[1], 0) + group(w2, 2 / 50) + group(w3, 1 / 50, 1)
        prior += group(b1, 1) + group(b2, 1) + group(b3, 1)
        return fit + prior - (state[-2] + 1) ** 2 / 8 - (state[-1] - np.log(6)) ** 2 / 2

    return density


def theirs(density: Any, start: np.ndarray, batched: bool) -> Callable[[], object]:
    """The chains are spread over the cores, and on each they run batched or in turn."""
    sampler = blackjax.mclmc(density, 300 * STEP_SIZE, STEP_SIZE, isokinetic_velocity_verlet)

    def chain(state: Any) -> Any:
        keys = jax.random.split(jax.random.key(0), STEPS)
        return jax.lax.scan(lambda s, key: (sampler.step(key, s)[0], None), state, keys)[0]

    states = jax.vmap(lambda position: sampler.init(position, jax.random.key(1)))(start)
    states = jax.tree.map(lambda a: a.reshape(jax.device_count(), -1, *a.shape[1:]), states)
    steps = jax.pmap(jax.vmap(chain) if batched else partial(jax.lax.map, chain))
    return lambda: jax.block_until_ready(steps(states))


def run(options: harness.Options) -> None:
    harness.header("set", "dubiety, µs", "BlackJAX, rows first", "ratio", "rows last", "ratio")
    for name in options.sets or ("concrete", "power"):
        x, y, *_ = next(uci.splits(options.data, name))
        network, likelihood = (
            dense_network([x.shape[1], 50, 50, 2], "relu"),
            likelihoods.StudentT(heteroscedastic=True),
        )
        model = build_model(network, as_data((x, y), 0), likelihood, priors.Hierarchical())
        start = starts.initial(model, CHAINS, torch.Generator())
        contestants = {"ours": ours(model, start)}
        for rows_last in (False, True):
            density, expected = log_joint(model, rows_last), model.gradient(start)[0].numpy()
            error = np.linalg.norm(jax.grad(density)(start[0].numpy()) - expected)
            assert error < 1e-3 * np.linalg.norm(expected), "the two log joints differ"
            for batched in (False, True):
                contestants[f"{rows_last} {batched}"] = theirs(density, start.numpy(), batched)
        times = {key: 1e6 * t / STEPS for key, t in harness.race(contestants, 3).items()}
        cells: list[object] = [name, round(times["ours"])]
        for rows_last in (False, True):
            best = min(times[f"{rows_last} {batched}"] for batched in (False, True))
            cells += [round(best), best / times["ours"]]
        harness.row(cells)
