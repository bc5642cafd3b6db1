"""The cost of each method's defaults on a tiny GRU and a tiny transformer, with 161 rows."""

import time
import warnings

import torch
from torch import Tensor, nn

import dubiety
from benchmarks import harness
from dubiety import metrics

METHODS = ("map", "ensemble", "mclmc", "sghmc", "hmc", "nuts", "sgld", "mala")


class GRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrent, self.out = nn.GRU(3, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.recurrent(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(3, 16), nn.Parameter(0.1 * torch.randn(10, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.out = nn.Linear(16, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.layer(self.embed(x) + self.positions).mean(1))


def rows(count: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, 10, 3)
    return x, (x[:, -1, 0] + 2 * x[:, :, 1].mean(1)).tanh() + 0.1 * torch.randn(count)


def run(options: harness.Options) -> None:
    warnings.simplefilter("ignore", dubiety.SamplingWarning)
    torch.manual_seed(0)
    train, (x, y) = rows(161), rows(1000)
    harness.header("network", "method", "CPU seconds", "RMSE", "90% covers")
    for network in (GRU, Transformer):
        for method in options.methods or METHODS:
            began = time.process_time()
            posterior = dubiety.fit(network(), train, "gaussian", method=method)
            seconds, p = time.process_time() - began, posterior.predict(x)
            scores = [metrics.rmse(p, y), f"{metrics.coverage(p, y):.0%}"]
            harness.row([network.__name__, method, seconds, *scores])
