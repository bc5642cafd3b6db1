"""An SGLD step on the MNIST MLP, beside posteriors and a plain gradient with one noise draw."""

import time

import numpy as np
import torch
from torch.nn import functional

from benchmarks import harness
from dubiety import likelihoods, priors
from dubiety.data import as_data
from dubiety.estimators.networks import dense_network
from dubiety.inference import starts
from dubiety.model.build import build_model
from dubiety.model.joint import Model
from dubiety.runtime import randomness
from dubiety.sampling import minibatch
from dubiety.sampling.kernels import stochastic

BATCH, WARMUP, STEPS = 128, 40, 500


@torch.no_grad()
def ours(model: Model) -> float:
    """Seconds a step of one default chain, with its share of retuning, checks and draws."""
    generator, marks = randomness.seeded(0), []
    start = starts.initial(model, 1, generator)
    stochastic.sample(
        stochastic.Langevin(),
        minibatch.noisy(model, start, BATCH, generator),
        start,
        stochastic.StepSizes.cyclical(WARMUP, 2 * STEPS, 8, 2),
        preconditioned=True,
        step_size=None,
        generator=generator,
        advance=lambda _: marks.append(time.perf_counter()),
    )
    return (marks[WARMUP + STEPS - 1] - marks[WARMUP - 1]) / STEPS


def run(options: harness.Options) -> None:
    import posteriors

    images = np.load(options.data / "images" / "mnist.npz")
    x = torch.from_numpy(images["x_train"]).flatten(1) / 255
    y, net = torch.from_numpy(images["y_train"]).long(), dense_network([784, 400, 400, 10], "relu")
    model = build_model(net, as_data((x, y), 0), likelihoods.Categorical(), priors.Hierarchical())
    batches, noise = model.data.batches(BATCH, torch.Generator()), model.network.weights

    def plain() -> None:
        batch = next(batches)
        net.zero_grad()
        functional.cross_entropy(net(batch.x), batch.y[:, 0].long()).backward()
        noise.normal_()

    def log_posterior(weights: dict, batch: object) -> tuple[torch.Tensor, torch.Tensor]:
        logits = torch.func.functional_call(net, weights, batch.x)
        prior = sum(w.square().sum() for w in weights.values()) / (2 * len(x))
        return -functional.cross_entropy(logits, batch.y[:, 0].long()) - prior, torch.tensor([])

    sampler = posteriors.sgmcmc.sgld.build(log_posterior, lr=1e-2, temperature=1 / len(x))
    state = sampler.init({name: p.detach().clone() for name, p in net.named_parameters()})

    def theirs() -> None:
        sampler.update(state, next(batches), inplace=True)

    repeated = {
        name: lambda step=step: [step() for _ in range(100)]
        for name, step in (("plain gradient and noise", plain), ("posteriors", theirs))
    }
    times = {name: seconds / 100 for name, seconds in harness.race(repeated, 3).items()}
    step = min(ours(model) for _ in range(2))
    harness.header("step", "milliseconds", "over dubiety's")
    for name, seconds in ({"dubiety": step} | times).items():
        harness.row([name, 1e3 * seconds, seconds / step])
