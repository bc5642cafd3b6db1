"""`map` beside plain Adam, each for ten epochs of MNIST on a 784-400-400-10 network."""

import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import dubiety
from benchmarks import harness
from benchmarks.cases.variational_mnist import images, mlp

EPOCHS = 10


def by_adam(net: nn.Module, x: Tensor, y: Tensor, new: Tensor) -> Tensor:
    adam = torch.optim.Adam(net.parameters(), fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            adam.zero_grad()
            cross_entropy(net(x[rows]), y[rows]).backward()
            adam.step()
    return net(new).detach().softmax(1)


def by_map(net: nn.Module, x: Tensor, y: Tensor, new: Tensor) -> Tensor:
    method = dubiety.methods.MAP(epochs=EPOCHS)
    return dubiety.fit(net, (x, y), "categorical", method=method).predict(new).probs


def run(options: harness.Options) -> None:
    train, (x, y) = (images(options.data, "mnist", part) for part in ("train", "test"))
    harness.header("method", "error", "log-loss", "CPU seconds")
    contestants = {"map": by_map, "adam": by_adam}
    for name in options.methods or contestants:
        torch.manual_seed(0)
        began = time.process_time()
        probs = contestants[name](mlp(), *train, x)
        error, loss = (probs.argmax(1) != y).double().mean(), cross_entropy(probs.log(), y)
        harness.row([name, f"{error:.2%}", float(loss), time.process_time() - began])
