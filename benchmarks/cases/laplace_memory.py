"""Peak memory of Laplace with many outputs, each job in a fresh process."""

import multiprocessing
import resource
import time

import torch

import dubiety
from benchmarks import harness
from dubiety.estimators.networks import dense_network
from dubiety.methods import Laplace

ROWS, PREDICTED = 2000, 500
JOBS = [
    ([128, 3100], "categorical", "auto"),
    ([128, 3100], "categorical", "diagonal"),
    ([128, 3100], "categorical", "full"),
    ([64, 128, 10_000], "categorical", "auto"),
    ([64, 128, 10_000], "gaussian", "auto"),
]


def job(widths: list[int], likelihood: str, structure: str) -> tuple[str, float, int]:
    torch.manual_seed(0)
    net, x = dense_network(widths, "relu"), torch.randn(ROWS, widths[0])
    with torch.no_grad():
        y = net(x).add_(torch.randn(ROWS, widths[-1]))
    y = y if likelihood == "gaussian" else y.argmax(1)
    start, method = time.process_time(), Laplace(structure=structure)
    try:
        posterior = dubiety.fit(net, (x, y), likelihood, method=method, pretrained=True)
        p = posterior.predict(x[:PREDICTED])
        assert (p.probs if p.is_classification else p.std).isfinite().all()
        outcome = posterior.results["structure"]
    except dubiety.DubietyError:
        outcome = "refused"
    return outcome, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run(options: harness.Options) -> None:
    harness.header("network", "likelihood", "structure", "outcome", "CPU seconds", "peak MB")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for widths, *settings in JOBS:
            outcome, seconds, peak = pool.apply(job, (widths, *settings))
            harness.row(["-".join(map(str, widths)), *settings, outcome, seconds, peak // 1000])
