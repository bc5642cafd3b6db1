"""Default posteriors of six trained networks, beside the plain network and temperature scaling.

Each network is under- and over-trained, and the fit is given 300 of its training rows, or all.
Log-loss is for each label. AUROC tells foreign rows from test rows. Costs are ratios of CPU time:
a fit to one epoch of Adam on the same rows, and a prediction to a forward pass.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import optimize
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import dubiety
from benchmarks import harness, trained_networks
from benchmarks.trained_networks import Pair, Task, logits
from dubiety.data import count, take

FEW, BATCH = 300, 128
_Result = TypeVar("_Result")


def timed(action: Callable[[], _Result]) -> tuple[_Result, float]:
    """The result, and its CPU seconds: the least of three runs, if one is short."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.5:
        start = time.process_time()
        result = action()
        times.append(time.process_time() - start)
    return result, min(times)


@torch.no_grad()
def forward(net: nn.Module, x: Any) -> Tensor:
    starts = range(0, count(x), BATCH)
    return torch.cat([logits(net, take(x, slice(start, start + BATCH))) for start in starts])


def log_loss(probs: Tensor, y: Tensor) -> float:
    return -float(probs.gather(-1, y[..., None]).clamp(min=1e-37).log().mean())


def temperature(f: Tensor, y: Tensor) -> float:
    def loss(log: float) -> float:
        return log_loss((f.double() / np.exp(log)).softmax(-1), y)

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-4, 4), method="bounded").x))


def auroc(known: Tensor, foreign: Tensor) -> str:
    """Of a doubt for each label, averaged over each row."""
    doubts = torch.cat([known, foreign]).reshape(len(known) + len(foreign), -1).mean(1)
    return f"{roc_auc_score(np.arange(len(doubts)) >= len(known), doubts):.2f}"


class Trial:
    """One trained network, and what it does without a posterior."""

    def __init__(self, net: nn.Module, task: Task) -> None:
        self.net, self.task, self.sets = net, task, {"clean": task.test} | task.shifted
        clean, self.forward_seconds = timed(partial(forward, net, task.test[0]))
        f = {"clean": clean} | {k: forward(net, x) for k, (x, _) in task.shifted.items()}
        heat = temperature(forward(net, task.validation[0]), task.validation[1])
        self.plain, self.scaled = (
            {k: log_loss((f[k].double() / t).softmax(-1), y) for k, (_, y) in self.sets.items()}
            for t in (1, heat)
        )
        tops = (v.double().softmax(-1).amax(-1) for v in (clean, forward(net, task.foreign)))
        self.max_softmax = auroc(*(-top for top in tops))
        twin, rows = copy.deepcopy(net), self.rows(2 * BATCH)
        adam = trained_networks.optimiser(twin, task.rate)
        self.row_seconds = timed(partial(trained_networks.epoch, twin, rows, adam, BATCH))[1] / (
            2 * BATCH
        )

    def rows(self, most: int | None) -> Pair:
        return take(self.task.train[0], slice(most)), self.task.train[1][:most]

    def figures(self, most: int | None) -> list[object]:
        rows, task = self.rows(most), self.task
        fit = partial(dubiety.fit, self.net, rows, "categorical", pretrained=True)
        validated = fit(validation=task.validation)  # first, so that no compiler is timed
        default, fitting = timed(fit)

        def predict() -> tuple[dubiety.Predictive, Tensor]:
            p = default.predict(task.test[0])
            return p, p.probs

        (clean, probs), predicting = timed(predict)
        foreign = default.predict(task.foreign)
        alone = {k: log_loss(default.predict(x).probs, y) for k, (x, y) in task.shifted.items()}
        tuned = {k: log_loss(validated.predict(x).probs, y) for k, (x, y) in self.sets.items()}

        def shifted(losses: dict[str, float], against: dict[str, float]) -> str:
            return ", ".join(f"{losses[k] / against[k]:.2f}" for k in task.shifted)

        return [
            len(rows[1]),
            f"{self.plain['clean']:.3f}",
            f"{log_loss(probs, task.test[1]) / self.plain['clean']:.3f}",
            shifted(alone, self.plain),
            f"{tuned['clean'] / self.scaled['clean']:.3f}",
            shifted(tuned, self.plain),
            shifted(tuned, self.scaled),
            self.max_softmax,
            auroc(*(-p.probs.double().amax(-1) for p in (clean, foreign))),
            auroc(clean.mutual_information, foreign.mutual_information),
            f"{fitting / (len(rows[1]) * self.row_seconds):.1f}",
            f"{predicting / self.forward_seconds:.1f}",
        ]


def run(options: harness.Options) -> None:
    harness.header(
        *("network", "epochs", "rows", "plain log-loss", "clean / plain", "shifted / plain"),
        *("validated: clean / scaled", "shifted / plain", "shifted / scaled"),
        *("AUROC: max-softmax", "top probability", "mutual information"),
        *("fit, epochs", "prediction, passes"),
    )
    for name in options.sets or trained_networks.TASKS:
        task = trained_networks.task(options.data, name)
        for epochs in task.epochs:
            trial = Trial(trained_networks.trained(name, task, epochs), task)
            for most in (FEW, None):
                harness.row([name, epochs, *trial.figures(most)])
