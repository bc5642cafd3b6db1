"""Effective draws of the test predictions per CPU second: NUTS beside NumPyro's.

Both sample one log joint, on 50 ReLU units, from the same trained starting points, with the same
warm-up, draws, target acceptance and depth. They take turns, and each one's best time counts.
Compilation does not.
"""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from arviz_stats.base import array_stats

from benchmarks import harness, uci
from dubiety import likelihoods, priors
from dubiety.data import as_data
from dubiety.estimators.networks import dense_network
from dubiety.inference import starts, training
from dubiety.model.build import build_model
from dubiety.model.compiled_density import quickest
from dubiety.model.joint import Model
from dubiety.runtime import randomness
from dubiety.sampling.kernels import adaptation
from dubiety.sampling.kernels.no_u_turn import NoUTurn

HIDDEN = 50
CHAINS, DEPTH, ROUNDS = 4, 7, 3
LENGTHS = {"concrete": 150, "power": 50}  # the trajectories of warm-up, and again of draws
# XLA's fastest settings on one core.
XLA = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_multi_thread_eigen": False,
}
# Gives draws ``(length, C, D)``, and a chain's mean number of steps for each.
Sampler = Callable[[], tuple[torch.Tensor, float]]


def ours(model: Model, start: torch.Tensor, length: int) -> Sampler:
    def sample(length: int = length) -> tuple[torch.Tensor, float]:
        chains = adaptation.sample(
            NoUTurn(0.8, 2**DEPTH),
            quickest(model, CHAINS),
            start,
            warmup=length,
            draws=length,
            thinning=1,
            generator=randomness.seeded(0),
            advance=lambda _: None,
        )
        return chains.draws, chains.steps

    sample(1)
    return sample


def potential(model: Model, rows_last: bool) -> Callable:
    """Minus our default log joint in JAX, up to a constant."""
    import jax
    import jax.numpy as jnp

    x, y = (jnp.asarray(part.numpy()) for part in (model.data.x, model.data.y[:, 0]))
    slots, x_t = list(model.network.layout), jnp.array(x.T)

    def group(tensor: jax.Array, variance: float, axis: int | None = None) -> jax.Array:
        squares = (tensor**2).sum(axis)
        return ((1 + tensor.size / squares.size / 2) * jnp.log(variance + squares / 2)).sum()

    def energy(state: jax.Array) -> jax.Array:
        w1, b1, w2, b2 = (state[slot.span].reshape(slot.shape) for slot in slots)
        if rows_last:
            mean = w2[0] @ jax.nn.relu(w1 @ x_t + b1[:, None]) + b2
        else:
            mean = jax.nn.relu(x @ w1.T + b1) @ w2[0] + b2
        misfit = len(y) * state[-1] + ((y - mean) ** 2).sum() * jnp.exp(-2 * state[-1]) / 2
        prior = group(w1, 1 / x.shape[1], 0) + group(w2, 1 / HIDDEN) + group(b1, 1) + group(b2, 1)
        return misfit + prior + (state[-1] + 1) ** 2 / 8

    return energy


def numpyro(model: Model, start: torch.Tensor, length: int) -> Sampler:
    """In the faster of two layouts. Chains run in turn, which on one core is best."""
    import jax
    from numpyro.infer import NUTS

    first, layouts = jax.numpy.asarray(start[0].numpy()), {}
    for rows_last in (False, True):
        gradient = jax.jit(jax.grad(potential(model, rows_last)))
        layouts[rows_last] = lambda g=gradient: [g(first).block_until_ready() for _ in range(50)]
        moved = start + 0.1  # away from the mode, where the gradient is only rounding
        expected = model.gradient(moved)[0].numpy()
        error = np.linalg.norm(gradient(moved[0].numpy()) + expected)
        assert error < 1e-3 * np.linalg.norm(expected), "the two log joints differ"
    times = harness.race(layouts)
    kernel = NUTS(potential_fn=potential(model, min(times, key=times.get)), max_tree_depth=DEPTH)

    def step(state: object, _: None) -> tuple[object, object]:
        state = kernel.sample(state, (), {})
        return state, (state.z, state.num_steps)

    states = [
        kernel.init(jax.random.key(c), length, jax.numpy.asarray(position.numpy()))
        for c, position in enumerate(start)
    ]
    chain = jax.jit(lambda s: jax.lax.scan(step, s, length=2 * length)[1])
    compiled = chain.lower(states[0]).compile(XLA)

    def sample() -> tuple[torch.Tensor, float]:
        runs = [compiled(state) for state in states]
        draws, steps = (np.stack([run[i][length:] for run in runs], 1) for i in (0, 1))
        return torch.from_numpy(draws), float(steps.mean())

    return sample


@torch.no_grad()
def run(options: harness.Options) -> None:
    columns = ("seconds", "steps a draw", "µs a step", "median ESS", "per second")
    harness.header("set", "sampler", *columns, "ESS within chains", "per second", "R-hat", "RMSE")
    for name in options.sets or LENGTHS:
        x, y, x_test, y_test = next(uci.splits(options.data, name))
        network = dense_network([x.shape[1], HIDDEN, 1], "relu")
        model = build_model(
            network, as_data((x, y), 0), likelihoods.Gaussian(), priors.Hierarchical()
        )
        plan, generator = training.Plan.for_model(model, 1), randomness.seeded(0)
        start, length = starts.dispersed(model, CHAINS, generator), LENGTHS[name]
        start = training.warm_start(model, start, plan, generator, abs)
        samplers = {"dubiety": ours(model, start, length), "numpyro": numpyro(model, start, length)}
        results, times = {}, dict.fromkeys(samplers, math.inf)
        for sampler in [*samplers] * ROUNDS:
            began = time.process_time()
            results[sampler] = samplers[sampler]()
            times[sampler] = min(times[sampler], time.process_time() - began)
        for sampler, (draws, steps) in results.items():
            seconds = times[sampler]
            f = model.network.forward_all(draws.flatten(0, 1), model.predictor.inputs(x_test[:100]))
            f = f.reshape(length, CHAINS, -1).numpy()
            pooled, rhat = (np.median(s(f, 1, 0)) for s in (array_stats.ess, array_stats.rhat))
            within = sum(np.median(array_stats.ess(f[:, [c]], 1, 0)) for c in range(CHAINS))
            rmse = np.sqrt(np.mean((y.mean() + y.std() * f.mean((0, 1)) - y_test[:100]) ** 2))
            each = 1e6 * seconds / (2 * length * steps)
            rates = (each, pooled, pooled / seconds, within, within / seconds)
            harness.row([name, sampler, seconds, round(steps), *map(float, (*rates, rhat, rmse))])
