"""Laplace with defaults on the small UCI sets, beside laplace-torch's marglik_training."""

import time
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import dubiety
from benchmarks import harness, uci
from dubiety import metrics
from dubiety.estimators.networks import dense_network


def network(split: uci.Split) -> torch.nn.Module:
    return dense_network([split.x.shape[1], 50, 50, 1], "relu")


def estimator(split: uci.Split) -> tuple[float, float]:
    model = dubiety.BayesianRegressor(method="laplace").fit(split.x, split.y)
    p = model.predict_dist(split.x_test)
    return metrics.log_likelihood(p, split.y_test), metrics.coverage(p, split.y_test)


def gaussian(split: uci.Split) -> tuple[float, float]:
    """The peer's network and likelihood."""
    posterior = dubiety.fit(network(split), (split.x, split.y), "gaussian", method="laplace")
    p = posterior.predict(split.x_test)
    return metrics.log_likelihood(p, split.y_test), metrics.coverage(p, split.y_test)


def marglik(split: uci.Split) -> tuple[float, float]:
    import laplace

    torch.manual_seed(0)
    parts, scale = split.standardised()
    x, y, x_test, y_test = map(torch.tensor, parts)
    loader = DataLoader(TensorDataset(x, y[:, None]), batch_size=len(x))
    peer = laplace.marglik_training(
        network(split),
        loader,
        "regression",
        backend=laplace.curvature.AsdlGGN,
        optimizer_kwargs={"lr": 0.01},
        scheduler_cls=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_kwargs={"T_max": 1000},
        n_epochs=1000,
        marglik_frequency=25,
        n_hypersteps=20,
    )[0]
    mean, variance = (part.detach().flatten() for part in peer(x_test))
    normal = torch.distributions.Normal(mean, (variance + peer.sigma_noise.detach() ** 2).sqrt())
    covered = (normal.cdf(y_test) - 0.5).abs() <= 0.45
    return float(normal.log_prob(y_test).mean()) - np.log(scale), float(covered.float().mean())


def run(options: harness.Options) -> None:
    warnings.simplefilter("ignore")
    contestants = {"estimator": estimator, "gaussian": gaussian, "marglik": marglik}
    harness.header("set", "method", "splits", "log-likelihood", "90% covers", "CPU seconds")
    for name in options.sets or uci.SMALL:
        splits = list(uci.splits(options.data, name, options.splits))
        for method in options.methods or contestants:
            start = time.process_time()
            scores, covers = zip(*map(contestants[method], splits), strict=True)
            seconds = (time.process_time() - start) / len(splits)
            figures = [harness.estimate(scores), f"{np.mean(covers):.1%}", seconds]
            harness.row([name, method, len(splits), *figures])
