"""Kronecker Laplace on trained MNIST networks, beside laplace-torch."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import dubiety
from benchmarks import harness
from dubiety.laplace.gaussian import BlockGaussian
from dubiety.laplace.linalg.kronecker import KroneckerCovariance
from dubiety.laplace.posterior import Linearised
from dubiety.methods import Laplace

ROWS, PREDICTED = 10_240, 256
# laplace-torch builds Jacobians for all weights, so it is timed on fewer rows, and scaled.
PEER_ROWS = {"mlp": 8, "lenet": 64}


def network(name: str) -> nn.Sequential:
    if name == "mlp":
        first, widths = [], (784, 400, 400)
    else:
        first, widths = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)], (400, 120, 84)
        first += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    dense = [nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]), nn.ReLU()]
    return nn.Sequential(*first, nn.Flatten(), *dense, nn.Linear(widths[2], 10))


def trained(name: str, x: Tensor, y: Tensor) -> nn.Sequential:
    torch.manual_seed(0)
    net = network(name)
    adam = torch.optim.Adam(net.parameters(), 2e-3, weight_decay=1e-4, fused=True)
    batches = [rows for _ in range(10) for rows in torch.randperm(len(x)).split(128)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, len(batches))
    for rows in batches:
        adam.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        adam.step()
        schedule.step()
    return net.eval()


def peer_fit(net: nn.Module, x: Tensor, y: Tensor, subset: str, sampled: bool) -> Any:
    """Its fastest backend and batch size, and 30 steps on the prior, which is about converged."""
    import laplace

    options = {"backend": laplace.curvature.AsdlGGN, "backend_kwargs": {"stochastic": sampled}}
    peer = laplace.Laplace(copy.deepcopy(net), "classification", subset, "kron", **options)
    batches = [slice(start, start + 512) for start in range(0, len(x), 512)]
    peer.fit(DataLoader(TensorDataset(x, y), batch_size=None, sampler=batches))
    structure = "layerwise" if subset == "all" else "scalar"
    peer.optimize_prior_precision("glm", n_steps=30, lr=0.3, prior_structure=structure)
    return peer


@torch.no_grad()
def peer_probs(peer: Any, ours: Linearised, x: Tensor) -> Tensor:
    """Its probit prediction for many rows, from its own factors but without its Jacobians."""
    precision, parts = peer.posterior_precision, []
    factors = list(
        zip(precision.eigenvectors, precision.eigenvalues, precision.deltas, strict=True)
    )
    for weight, bias in zip(factors[::2], factors[1::2], strict=True):
        (left, right), values = weight[0], torch.outer(*weight[1]) + weight[2]
        variance = 1 / torch.cat([values, bias[1][0][:, None] + bias[2]], 1)
        right = torch.block_diag(right, torch.ones(1, 1))
        parts.append(KroneckerCovariance(left[None], right[None], variance[None]))
    theirs = replace(
        ours, gaussian=BlockGaussian(ours.gaussian.blocks, parts), by_layer=False, widths=[]
    )
    outputs = [theirs._outputs(rows) for rows in x.split(128)]
    logits = [o.mean / (1 + torch.pi / 8 * o.variance.float()).sqrt() for o in outputs]
    probs = torch.cat(logits).softmax(1)
    torch.testing.assert_close(probs[:4], peer(x[:4]), atol=1e-4, rtol=1e-2)
    return probs


def contest(name: str, net: nn.Module, subset: str, train: tuple, test: tuple) -> None:
    options = {"method": Laplace(structure="kronecker"), "parameters": subset, "pretrained": True}
    fit = partial(dubiety.fit, net, train, "categorical", **options)
    fit_peer = partial(peer_fit, net, *train, subset)
    ours, peer, x, y = fit(), fit_peer(True), *test
    fits = harness.race({"ours": fit, "peer": partial(fit_peer, True)}, rounds=2)
    exact = harness.timed(partial(fit_peer, False))[1]
    rows = PEER_ROWS[name] if subset == "all" else PREDICTED
    with torch.no_grad():
        racers = {"ours": lambda: ours.predict(x[:PREDICTED]).probs, "peer": lambda: peer(x[:rows])}
        predictions = harness.race(racers, rounds=2 if subset == "all" else 5)
        plain = -nn.functional.cross_entropy(net(x), y)
    theirs = peer_probs(peer, ours, x).gather(1, y[:, None]).log().mean()
    scores = [ours.predict(x).log_prob(y).mean(), theirs, plain]
    slow = predictions["peer"] * PREDICTED / rows
    times = [fits["ours"], fits["peer"], exact, predictions["ours"], slow]
    harness.row([name, subset, *times, *(f"{score:.4f}" for score in scores)])


def run(options: harness.Options) -> None:
    warnings.simplefilter("ignore")
    with np.load(options.data / "images" / "mnist.npz") as file:
        x, y, x_test, y_test = (
            torch.tensor(file[key]) for key in ("x_train", "y_train", "x_test", "y_test")
        )
    train = (x[:ROWS].reshape(-1, 1, 28, 28) / 255, y[:ROWS].long())
    test = (x_test.reshape(-1, 1, 28, 28) / 255, y_test.long())
    times = ["fit s", "peer, sampled", "peer, exact", f"predict {PREDICTED} s", "peer"]
    harness.header("network", "weights", *times, "log-likelihood", "peer", "plain")
    for name in options.sets or PEER_ROWS:
        net = trained(name, *train)
        for subset in options.methods or ("all", "last_layer"):
            contest(name, net, subset, train, test)
