"""The variational methods on MNIST: error, pruning, and telling Fashion-MNIST apart."""

import time
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import dubiety
from benchmarks import harness
from dubiety.methods import MAP, VI, AlphaDivergence, BayesByBackprop, Dropout

METHODS = {
    "bbb": BayesByBackprop(),
    "vi": VI(epochs=10),
    "alpha": AlphaDivergence(epochs=10),
    "dropout": Dropout(epochs=10),
    "map": MAP(epochs=10),
}


def images(data: Path, file: str, part: str) -> tuple[Tensor, Tensor]:
    """Pixels from 0 to 1, ``(N, 1, 28, 28)``, and labels."""
    arrays = np.load(data / "images" / f"{file}.npz")
    x = torch.as_tensor(arrays[f"x_{part}"]).reshape(-1, 1, 28, 28) / 255
    return x, torch.as_tensor(arrays[f"y_{part}"]).long()


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(400, 10))


def run(options: harness.Options) -> None:
    train, (x, y) = (images(options.data, "mnist", part) for part in ("train", "test"))
    fashion = images(options.data, "fashion_mnist_test", "test")[0]
    is_fashion = np.repeat([0, 1], [len(x), len(fashion)])

    def error(p: dubiety.Predictive) -> str:
        return f"{(p.probs.argmax(1) != y).double().mean():.2%}"

    scores = ("error", "75% pruned", "log-likelihood", "AUROC, entropy", "AUROC, information")
    harness.header("method", "training", "temperature", "CPU seconds", *scores)
    for name in options.methods or METHODS:
        torch.manual_seed(0)
        start = time.process_time()
        posterior = dubiety.fit(mlp(), train, "categorical", method=METHODS[name])
        seconds = round(time.process_time() - start)
        known, unknown = posterior.predict(x), posterior.predict(fashion)
        pruned = error(posterior.prune(0.75).predict(x)) if hasattr(posterior, "prune") else ""
        areas = [
            roc_auc_score(is_fashion, torch.cat([getattr(p, score) for p in (known, unknown)]))
            for score in ("entropy", "mutual_information")
        ]
        fit = known.log_prob(y).mean().item()
        shown = [posterior.notes.get(key, "") for key in ("training", "temperature")]
        harness.row([name, *shown, seconds, error(known), pruned, fit, *areas])
