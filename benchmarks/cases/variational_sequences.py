"""The variational methods and `map`, for a tiny GRU and a tiny transformer, on 161 rows."""

import time

import torch
from torch import Tensor, nn

import dubiety
from benchmarks import harness

ROWS, LENGTH, WIDTH = 161, 12, 16


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(1, WIDTH, batch_first=True), nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.head = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH) / 10)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.first(x) + self.places)[:, -1])


def series(rows: int) -> tuple[Tensor, Tensor]:
    """Noisy stretches of sines, and the next value of each."""
    phase, speed = 6.3 * torch.rand(rows, 1), 0.3 + 0.4 * torch.rand(rows, 1)
    values = (phase + speed * torch.arange(LENGTH + 1)).sin() + 0.1 * torch.randn(rows, LENGTH + 1)
    return values[:, :-1, None], values[:, -1]


def run(options: harness.Options) -> None:
    torch.manual_seed(0)
    data, (x, y) = series(ROWS), series(500)
    harness.header("network", "method", "CPU seconds", "RMSE", "90% covers", "training")
    for make in (Recurrent, Transformer):
        for name in options.methods or ("vi", "bbb", "alpha", "dropout", "ivon", "map"):
            began = time.process_time()
            posterior = dubiety.fit(make(), data, "gaussian", method=name)
            seconds, scores = (
                time.process_time() - began,
                dubiety.metrics.scores(posterior.predict(x), y),
            )
            figures = [seconds, scores["rmse"], f"{scores['coverage']:.1%}"]
            harness.row([make.__name__, name, *figures, posterior.notes.get("training", "")])
