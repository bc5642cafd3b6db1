"""IVON from scratch on 5,000 images, beside Adam with temperature scaling, and ivon-opt.

Each peer is given the best of its settings, and Adam its best temperature, on the scored images
themselves. IVON is given nothing.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import dubiety
from benchmarks import harness
from benchmarks.cases.variational_mnist import images
from benchmarks.cases.variational_speed import lenet

ROWS, SCORED, BATCH, DRAWS = 5000, 3000, 64, 16
ADAM_EPOCHS, PEER_EPOCHS = (10, 20), 30
# The learning rate, effective sample size, first Hessian, weight decay and beta 2.
PEER_SETTINGS = ((0.2, 25_000, 0.1, 1e-4, 0.999), (0.2, 25_000, 0.1, 1e-3, 0.9999))
PEER_SETTINGS += ((0.1, 10_000, 0.2, 1e-3, 0.999),)

Images = tuple[Tensor, Tensor]
Predict = Callable[[Tensor], Tensor]  # to log probabilities


def _train(
    net: nn.Module,
    data: Images,
    optimiser: torch.optim.Optimizer,
    epochs: int,
    drawn: Callable[[], AbstractContextManager] = nullcontext,
) -> None:
    x, y = data
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * math.ceil(ROWS / BATCH))
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(BATCH):
            with drawn():
                optimiser.zero_grad()
                cross_entropy(net(x[rows]), y[rows]).backward()
            optimiser.step()
            decay.step()


def adam(net: nn.Module, data: Images, epochs: int) -> Predict:
    _train(net, data, torch.optim.Adam(net.parameters(), 3e-3, fused=True), epochs)
    return lambda x: net(x).log_softmax(1)


def peer(net: nn.Module, data: Images, settings: tuple[float, ...]) -> Predict:
    from ivon import IVON

    names = ("lr", "ess", "hess_init", "weight_decay", "beta2")
    optimiser = IVON(net.parameters(), **dict(zip(names, settings, strict=True)))
    _train(net, data, optimiser, PEER_EPOCHS, partial(optimiser.sampled_params, train=True))

    def draw(x: Tensor) -> Tensor:
        with optimiser.sampled_params():
            return net(x).log_softmax(1)

    return lambda x: torch.stack([draw(x) for _ in range(DRAWS)]).logsumexp(0) - math.log(DRAWS)


def ours(net: nn.Module, data: Images) -> Predict:
    posterior = dubiety.fit(net, data, "categorical", method="ivon")
    return lambda x: posterior.predict(x).probs.log()


def run(options: harness.Options) -> None:
    trainers = {f"Adam, {n} epochs": partial(adam, epochs=n) for n in ADAM_EPOCHS}
    trainers |= {f"ivon-opt {s}": partial(peer, settings=s) for s in PEER_SETTINGS}
    trainers["ivon"] = ours
    files = {"mnist": ("mnist", "train"), "fashion": ("fashion_mnist_test", "test")}
    harness.header("images", "training", "CPU seconds", "error", "log-loss", "at best temperature")
    for name in options.sets or files:
        x, y = images(options.data, *files[name])
        data, (x, y) = (x[:ROWS], y[:ROWS]), (x[-SCORED:], y[-SCORED:])
        if name == "mnist":
            x, y = (part[:SCORED] for part in images(options.data, "mnist", "test"))
        for label, train in trainers.items():
            if options.methods and label.split()[0].strip(",") not in options.methods:
                continue
            torch.manual_seed(0)
            began = time.process_time()
            predict = train(lenet(), data)
            seconds = time.process_time() - began
            with torch.no_grad():
                logs = predict(x)
            losses = [float(cross_entropy(logs / 2 ** (k / 8), y)) for k in range(-8, 17)]
            error = f"{(logs.argmax(1) != y).double().mean():.2%}"
            harness.row([name, label, seconds, error, losses[8], min(losses)])
