"""The evidence on MacKay's robot arm: network size, noise, planted inputs and a wrong prior."""

import numpy as np
import torch
from scipy import stats

import dubiety
from benchmarks import harness
from dubiety import metrics, priors
from dubiety.estimators.networks import dense_network

SIZES = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24)


def sizes(train: tuple, test: tuple) -> None:
    harness.header("hidden", "log evidence", "test RMSE", "noise", "effective parameters")
    found = []
    for size in SIZES:
        runs = []
        for seed in range(2):
            net = dense_network([2, size, 2], "tanh")
            posterior = dubiety.fit(net, train, "gaussian", method="laplace", seed=seed)
            p, gamma = posterior.predict(test[0]), posterior.effective_parameters
            error, noise = metrics.rmse(p, test[1]), float(p.aleatoric_std.mean())
            runs.append([posterior.log_evidence, error, noise, gamma])
        found += runs
        harness.row([size, *np.mean(runs, 0).tolist()])
    evidence, error = np.transpose(found)[:2]
    r, rho = stats.pearsonr(evidence, error)[0], stats.spearmanr(evidence, error)[0]
    print(f"\nOver {len(found)} fits, evidence against error: Pearson {r:.2f}, Spearman {rho:.2f}")


def planted(train: tuple) -> None:
    noise = torch.randn(len(train[0]), 4, generator=torch.Generator().manual_seed(0))
    net, data = dense_network([6, 12, 2], "tanh"), (torch.cat([train[0], noise], 1), train[1])
    posterior = dubiety.fit(net, data, "gaussian", method="laplace")
    print()
    harness.header("", "angle 1", "angle 2", *["noise"] * 4)
    harness.row(["prior scale", *posterior.prior_std["0.weight"].tolist()])
    harness.row(["relevance", *posterior.relevance.tolist()])


def wrong_prior(train: tuple, test: tuple) -> None:
    networks = {f"{size} units": dense_network([2, size, 2], "tanh") for size in (4, 6, 12, 24)}
    for prior in ("auto", priors.Normal(1000.0)):
        print(f"\nprior={prior}")
        print(dubiety.compare(networks, train, "gaussian", held_out=test, prior=prior))


def run(options: harness.Options) -> None:
    table = np.loadtxt(options.data / "toy" / "mackay_robot_arm.csv", delimiter=",", skiprows=1)
    train, test = (
        tuple(part.float().split(2, 1)) for part in torch.tensor(table).split([200, 400])
    )
    sizes(train, test)
    planted(train)
    wrong_prior(train, test)
