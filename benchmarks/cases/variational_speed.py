"""Four epochs of VI beside bayesian-torch, posteriors and plain training; PBP beside NGBoost."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import dubiety
from benchmarks import harness, uci
from benchmarks.cases.variational_mnist import images, mlp
from dubiety.methods import PBP, VI

BATCH, ROWS, EPOCHS = 128, 12_800, 4


def lenet() -> nn.Module:
    first = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*first, *second, *head)


def _batches(rows: int) -> list[Tensor]:
    return [batch for _ in range(EPOCHS) for batch in torch.randperm(rows).split(BATCH)]


def _cpu_seconds(runs: dict[str, Callable[[], object]]) -> list[float]:
    """The better of two turns each. The first also loads what is compiled."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(2):
        for name, action in runs.items():
            began = time.process_time()
            action()
            times[name].append(time.process_time() - began)
    return [min(seconds) for seconds in times.values()]


def _train(net: nn.Module, x: Tensor, y: Tensor, penalty: Callable[[], Tensor | int]) -> None:
    optimiser = torch.optim.Adam(net.parameters(), fused=True)
    for rows in _batches(len(y)):
        optimiser.zero_grad()
        (cross_entropy(net(x[rows]), y[rows]) + penalty()).backward()
        optimiser.step()


def plain(net: nn.Module, x: Tensor, y: Tensor) -> None:
    _train(net, x, y, lambda: 0)


def ours(net: nn.Module, x: Tensor, y: Tensor) -> None:
    dubiety.fit(net, (x, y), "categorical", method=VI(epochs=EPOCHS, batch_size=BATCH))


def bayesian_torch(net: nn.Module, x: Tensor, y: Tensor) -> None:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss

    settings = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0}
    settings |= {"posterior_rho_init": -3.0, "type": "Reparameterization", "moped_enable": False}
    dnn_to_bnn(net, settings)
    _train(net, x, y, lambda: get_kl_loss(net) / len(y))


def posteriors(net: nn.Module, x: Tensor, y: Tensor) -> None:
    import torchopt
    from posteriors.vi import diag

    def log_posterior(weights: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        fit = -cross_entropy(torch.func.functional_call(net, weights, x[rows]), y[rows])
        return fit - sum(w.square().sum() for w in weights.values()) / (2 * len(y)), fit

    transform = diag.build(log_posterior, torchopt.adam(), 1 / len(y), stl=False, init_log_sds=-4.0)
    state = transform.init({name: p.detach() for name, p in net.named_parameters()})
    for rows in _batches(len(y)):
        state, _ = transform.update(state, rows, inplace=True)


def run(options: harness.Options) -> None:
    x, y = (part[:ROWS] for part in images(options.data, "mnist", "train"))
    trainers = {
        "plain": plain,
        "bayesian-torch": bayesian_torch,
        "posteriors": posteriors,
        "vi": ours,
    }
    trainers = {name: trainers[name] for name in options.methods or trainers}
    networks = {"MLP": mlp, "LeNet-5": lenet}
    print(f"CPU seconds for {EPOCHS} epochs of {ROWS:,} rows, with all that a fit does besides.\n")
    harness.header("network", *trainers)
    for name in options.sets or networks:
        make = networks[name]
        runs = {key: lambda t=train, make=make: t(make(), x, y) for key, train in trainers.items()}
        harness.row([name, *_cpu_seconds(runs)])
    if options.methods:
        return

    from ngboost import NGBRegressor

    split = next(uci.splits(options.data, "concrete", 1))
    models = {
        "pbp, 40 passes": dubiety.BayesianRegressor(PBP(epochs=40), hidden=(50,)),
        "NGBoost": NGBRegressor(verbose=False, random_state=0),
    }
    fits = {name: partial(model.fit, split.x, split.y) for name, model in models.items()}
    print()
    harness.header("data", *fits)
    harness.row(["concrete", *_cpu_seconds(fits)])
