"""Six small trained networks with their rows, each stopped early and trained for too long."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from dubiety.data import count, take

CACHE = Path.home() / ".cache" / "dubiety-benchmarks"
_BATCH, _TOKENS, _LETTERS = 32, 20, 48

Pair = tuple[Any, Tensor]


@dataclass(frozen=True)
class Task:
    """A network's recipe. `shifted` are changed test rows, and `foreign` inputs of another kind."""

    build: Callable[[], nn.Module]
    rate: float
    epochs: tuple[int, int]  # under-trained, and over-trained
    train: Pair
    validation: Pair
    test: Pair
    shifted: dict[str, Pair]
    foreign: Any


def logits(net: nn.Module, x: Any) -> Tensor:
    """With the classes last."""
    if isinstance(x, dict):
        return net(**x).logits
    return net(x).movedim(1, -1) if isinstance(net, UNet) else net(x)


def epoch(net: nn.Module, rows: Pair, adam: torch.optim.Optimizer, size: int = _BATCH) -> None:
    x, y = rows
    net.train()
    for batch in torch.randperm(count(x)).split(size):
        adam.zero_grad()
        f = logits(net, take(x, batch))
        functional.cross_entropy(f.flatten(0, -2), y[batch].flatten()).backward()
        adam.step()
    net.eval()


def optimiser(net: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in net.parameters() if p.requires_grad], rate, fused=True)


def trained(name: str, task: Task, epochs: int) -> nn.Module:
    """The network after so many `epochs`, one of the task's. It is trained once, and cached."""
    torch.manual_seed(0)
    net, path = task.build().eval(), CACHE / f"{name}-{epochs}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        adam = optimiser(net, task.rate)
        for done in range(1, max(task.epochs) + 1):
            epoch(net, task.train, adam)
            if done in task.epochs:
                torch.save(net.state_dict(), CACHE / f"{name}-{done}.pt")
    net.load_state_dict(torch.load(path))
    net.zero_grad()
    return net


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def _mlp() -> nn.Module:
    hidden = [nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(400, 10))


def _cnn() -> nn.Module:
    body = [_convolution(1, 16), nn.MaxPool2d(2), _convolution(16, 32), nn.MaxPool2d(2)]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_convolution(1, 8), _convolution(8, 16), _convolution(16, 32)])
        self.bottom = _convolution(32, 32)
        self.up = nn.ModuleList([_convolution(48, 16), _convolution(24, 8)])
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(layer(functional.max_pool2d(skips[-1], 2)))
        x = self.bottom(skips.pop())
        for layer in self.up:
            x = layer(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(26, 32)
        self.gru = nn.GRU(32, 64, batch_first=True, bidirectional=True)
        self.head = nn.Linear(128, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(x))[0])


def _rotated(x: Tensor, mode: str = "bilinear") -> Tensor:
    """By 45 degrees."""
    matrix = 0.5**0.5 * torch.tensor([[1.0, -1, 0], [1, 1, 0]]).expand(len(x), 2, 3)
    grid = functional.affine_grid(matrix, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, mode, align_corners=False)


def _images(data: Path, name: str) -> Task:
    """MNIST. The U-Net marks each pixel as background, or part of an even or an odd digit."""
    with np.load(data / "images" / "mnist.npz") as file:
        x, y = torch.tensor(file["x_train"][:14_000]), torch.tensor(file["y_train"][:14_000]).long()
    other = torch.tensor(np.load(data / "images" / "fashion_mnist_test.npz")["x_test"])
    x, other = (images.reshape(-1, 1, 28, 28) / 255 for images in (x, other))
    build, rate, epochs, rows, held, tested = {
        "mlp": (_mlp, 1e-3, (1, 20), 10_000, 1000, 3000),
        "cnn": (_cnn, 1e-3, (1, 15), 4000, 1000, 3000),
        "unet": (UNet, 3e-3, (3, 30), 600, 200, 400),
    }[name]
    test, turned = slice(-tested, None), y[-tested:]
    if name == "unet":
        y = (x[:, 0] > 0.5) * (1 + y % 2)[:, None, None]
        turned = _rotated(y[test, None].float(), "nearest")[:, 0].long()
    noisy = (x[test] + 0.4 * torch.randn_like(x[test])).clamp(0, 1)
    shifted = {"rotation": (_rotated(x[test]), turned), "noise": (noisy, y[test])}
    pairs = [(x[part], y[part]) for part in (slice(rows), slice(rows, rows + held), test)]
    return Task(build, rate, epochs, *pairs, shifted, other[:tested])


def _sentences(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "text" / "sst2_dev.tsv", sep="\t", quoting=3)


def _letters(data: Path, name: str) -> Task:
    """SST-2's letters without spaces. A tag says whether one begins a word, and ends one."""
    words = _sentences(data)["text_a"].str.findall("[a-z]+").sum()
    letters = [
        (ord(letter) - ord("a"), (i == 0) + 2 * (i == len(word) - 1))
        for word in words
        for i, letter in enumerate(word)
    ]
    rows = torch.tensor(letters[: len(letters) // _LETTERS * _LETTERS]).view(-1, _LETTERS, 2)
    train, validation, (x, y) = (part.unbind(2) for part in rows.tensor_split([900, 1100]))
    shifted = {"noise": (_replaced(x, torch.randint_like(x, 26), 0.3), y)}
    return Task(
        Tagger, 5e-3, (2, 25), train, validation, (x, y), shifted, torch.randint_like(x, 26)
    )


def _replaced(x: Tensor, others: Tensor, share: float) -> Tensor:
    return others.where(torch.rand(x.shape) < share, x)


def _text(data: Path, name: str) -> Task:
    """SST-2's sentiment, by DistilBERT's first two layers, or LoRA on MiniLM's first three."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    source, layers, rate, epochs = {
        "distilbert": ("distilbert/distilbert-base-uncased", {"n_layers": 2}, 5e-5, (2, 5)),
        "lora": ("sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": 3}, 3e-3, (7, 18)),
    }[name]

    def build() -> nn.Module:
        net = AutoModelForSequenceClassification.from_pretrained(source, **layers)
        if name == "distilbert":
            return net
        import peft

        return peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=4))

    table = _sentences(data)
    encoded = AutoTokenizer.from_pretrained(source)(
        table["text_a"].tolist(),
        padding=True,
        truncation=True,
        max_length=_TOKENS,
        return_tensors="pt",
    )
    inputs, y = (
        {key: encoded[key] for key in ("input_ids", "attention_mask")},
        torch.tensor(table["label"]),
    )
    parts = (slice(450), slice(450, 600), slice(600, None))
    train, validation, (x, y) = ((take(inputs, part), y[part]) for part in parts)
    ids = x["input_ids"]
    random = torch.randint_like(ids, 2000, 30_000).where(ids > 102, ids)  # lower ids are markers
    shifted = {"noise": (x | {"input_ids": _replaced(ids, random, 0.5)}, y)}
    return Task(build, rate, epochs, train, validation, (x, y), shifted, x | {"input_ids": random})


TASKS = {
    "mlp": _images,
    "cnn": _images,
    "unet": _images,
    "tagger": _letters,
    "distilbert": _text,
    "lora": _text,
}


def task(data: Path, name: str) -> Task:
    torch.manual_seed(0)
    return TASKS[name](data, name)
