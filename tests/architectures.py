"""Small networks of every awkward kind, each with data that it can learn."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


class Case(NamedTuple):
    net: nn.Module
    x: Any
    y: torch.Tensor
    likelihood: str

    def rows(self, chosen):
        if isinstance(self.x, dict):
            return {key: part[chosen] for key, part in self.x.items()}
        return tuple(p[chosen] for p in self.x) if isinstance(self.x, tuple) else self.x[chosen]


class Net(nn.Module):
    def __init__(self, steps, **layers):
        super().__init__()
        self.steps = steps
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args, **kwargs):
        return self.steps(self, *args, **kwargs)


def images(rows):
    y = torch.arange(rows) % 2
    return torch.randn(rows, 1, 4, 4) + 2 * y[:, None, None, None], y


def tokens(rows, length=5):
    return torch.randint(1, 6, (rows, length))


def table(net, rows):
    x = torch.randn(rows, 4)
    return Case(net, x, x[:, 0] - x[:, 1] + 0.1 * torch.randn(rows), "gaussian")


def convolution(rows):
    layers = [nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten()]
    return Case(nn.Sequential(*layers, nn.Linear(12, 2)), *images(rows), "categorical")


def recurrent(rows):
    def steps(m, x):
        return m.head(m.gru(m.lstm(x)[0])[0][:, -1])

    lstm, gru = nn.LSTM(1, 3, batch_first=True), nn.GRU(3, 3, batch_first=True)
    x = torch.randn(rows, 3, 1)
    y = x[:, -1, 0] + 0.1 * torch.randn(rows)
    return Case(Net(steps, lstm=lstm, gru=gru, head=nn.Linear(3, 1)), x, y, "gaussian")


def attention(rows):
    """A mapping in and out, and a mask that is passed by keyword."""

    def steps(m, ids, mask):
        hidden = m.encoder(m.table(ids), src_key_padding_mask=~mask)
        return OrderedDict(hidden=hidden, logits=m.head(hidden[:, 0]))

    encoder = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    net = Net(steps, table=nn.Embedding(6, 4), encoder=encoder, head=nn.Linear(4, 2))
    x = {"ids": tokens(rows), "mask": torch.arange(5) < torch.randint(2, 6, (rows, 1))}
    return Case(net, x, x["ids"][:, 0] % 2, "categorical")


def tagger(rows):
    """A label for each token, with padding, and a head that is tied to the embedding."""
    net = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 6))
    net[3].weight = net[0].weight
    x = tokens(rows)
    padded = torch.arange(5) >= torch.randint(2, 6, (rows, 1))
    return Case(net, x, (x % 2).masked_fill(padded, -100), "categorical")


def segmenter(rows):
    net, x = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Tanh(), nn.Conv2d(3, 2, 1)), images(rows)[0] - 1
    return Case(net, x, (x[:, 0] > 0).long(), "categorical")


def denoiser(rows):
    net, x = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Tanh(), nn.Conv2d(3, 1, 1)), images(rows)[0] - 1
    return Case(net, x, x / 2 + 0.1 * torch.randn_like(x), "gaussian")


def pair(rows):
    def steps(m, kind, size):
        return m.head(torch.cat([m.table(kind), size], 1))

    net = Net(steps, table=nn.Embedding(3, 2, sparse=True), head=nn.Linear(3, 1))
    kind, size = torch.arange(rows) % 3, torch.randn(rows, 1)
    return Case(net, (kind, size), kind + size[:, 0] + 0.1 * torch.randn(rows), "gaussian")


def shared(rows):
    """One layer under two names and called twice, beside a frozen one."""
    layer, frozen = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

    def steps(m, x):
        return m.head(m.again(m.first(x).tanh()) + m.frozen(x))

    return table(Net(steps, first=layer, again=layer, frozen=frozen, head=nn.Linear(4, 1)), rows)


def parametrised(rows):
    first = parametrizations.weight_norm(nn.Linear(4, 4))
    second = parametrizations.spectral_norm(nn.Linear(4, 4))
    return table(nn.Sequential(first, nn.Tanh(), second, nn.Linear(4, 1)), rows)


def checkpointed(rows):
    def steps(m, x):
        h = checkpoint(lambda h: m.b(h).tanh(), m.a(x), use_reentrant=False)
        return m.head(checkpoint(lambda h: h + m.c(h).tanh(), h, use_reentrant=h.requires_grad))

    layers = {name: nn.Linear(4, 4) for name in "abc"}
    return table(Net(steps, **layers, head=nn.Linear(4, 1)), rows)


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return functional.silu(x)

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def untransformable(rows):
    """An old-style function, a branch on values, and a write into a new tensor."""

    def steps(m, x):
        h, filled = _Swish.apply(m.a(x)), torch.zeros(len(x), 4, dtype=x.dtype, device=x.device)
        filled[:] = h if h.abs().max() < 1e6 else h.tanh()
        return m.head(filled)

    return table(Net(steps, a=nn.Linear(4, 4), head=nn.Linear(4, 1)), rows)


def half(rows):
    return table(nn.Sequential(nn.Linear(4, 4), nn.ELU(), nn.Linear(4, 1)).bfloat16(), rows)


_KINDS = [convolution, recurrent, attention, tagger, segmenter, denoiser, pair, shared]
_KINDS += [parametrised, checkpointed, untransformable, half]
CASES = {make.__name__: make for make in _KINDS}
