"""Means and variances through a dense ReLU network whose weights are independent.

Each unit's input is taken to be normal and independent of its neighbours', which is exact for one
hidden layer (Hernández-Lobato and Adams 2015). The loops are compiled, in float64 on the CPU.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network.layout import Layout
from dubiety.network.network import Network
from dubiety.runtime.jit import cached

_HARMLESS = (nn.Linear, nn.ReLU, nn.Flatten, nn.Identity, nn.Dropout)
_compiled: Any = cached(fastmath={"contract", "reassoc", "nsz"}, error_model="numpy")


class Moments:
    """The moments of a network's outputs. `user` names the method, for a refusal.

    The compiled functions take *weights* ``(2, W)``: the means and variances of every parameter,
    the random ones first. A *tape* ``(layers + 1, 8, widest)`` holds one row's pass: for each
    layer's outputs their means and variances, four derivatives of the ReLU's, and two gradients.
    """

    def __init__(self, network: Network, user: str) -> None:
        _require_dense_relu(network, user)
        random = {name: network.tensors[name] for name in network.layout.slots}
        tensors = random | dict(network.tensors)
        whole, layers = Layout(tensors), network.structure.dense
        self._held, self._size = _array(whole.flatten(tensors)), network.size
        starts: dict[str | None, int] = {None: -1, **{s.name: s.span.start for s in whole}}
        self.table = np.array(
            [
                (k.inputs, k.units, starts[k.weight], starts[k.bias], bool(k.activation))
                for k in layers
            ]
        )

    def weights(self, mean: Tensor, variance: Tensor) -> np.ndarray:
        """The compiled functions' array, given the random weights' moments ``(D,)``."""
        weights = np.stack([self._held, np.zeros_like(self._held)])
        weights[:, : self._size] = _array(mean), _array(variance)
        return weights

    def tape(self) -> np.ndarray:
        return np.zeros((len(self.table) + 1, 8, self.table[:, :2].max()))

    def rows(self, x: Inputs) -> np.ndarray:
        assert isinstance(x, Tensor)
        return _array(x.flatten(1))

    def forward(self, weights: np.ndarray, x: Inputs) -> Tensor:
        """The outputs' means and variances, ``(2, N, O)``."""
        return torch.from_numpy(_forward_rows(self.table, weights, self.rows(x), self.tape()))

    def pull(self, weights: np.ndarray, x: Inputs, gradient: Tensor) -> Tensor:
        """From a `gradient` by the result of `forward`, that by the random weights ``(2, D)``."""
        total = _pull_rows(self.table, weights, self.rows(x), self.tape(), _array(gradient))
        return torch.from_numpy(total[:, : self._size])


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64).contiguous().numpy()


def _require_dense_relu(network: Network, user: str) -> None:
    layers = network.structure.dense
    others = [layer for layer in layers if layer.activation not in (None, "relu")]
    if layers and not others:
        return
    culprits = [
        f"layer {name!r} is a {type(layer).__name__}"
        for name, layer in network.reference.module.named_modules()
        if not isinstance(layer, _HARMLESS) and not list(layer.children())
    ]
    culprits += [f"{k.activation} follows layer {k.weight.rpartition('.')[0]!r}" for k in others]
    culprits.append(f"the forward pass of {type(network.reference.module).__name__} does more")
    raise InputError(
        f"{user} needs a plain stack of Linear and ReLU layers, but {culprits[0]}. "
        "method='vi' takes any network."
    )


@_compiled
def forward(table: Any, weights: Any, x: Any, tape: Any) -> None:
    """Leave the moments of row `x`'s outputs in ``tape[-1, :2]``."""
    tape[0, 0, : len(x)] = x
    for i in range(len(table)):
        inputs, units, start, bias, rectified = table[i]
        zm, zv, out = tape[i, 0], tape[i, 1], tape[i + 1]
        for j in range(units):
            wm, wv = weights[0, start + j * inputs :], weights[1, start + j * inputs :]
            m, v = (weights[0, bias + j], weights[1, bias + j]) if bias >= 0 else (0.0, 0.0)
            for k in range(inputs):
                m += wm[k] * zm[k]
                v += wv[k] * (zm[k] * zm[k] + zv[k]) + wm[k] * wm[k] * zv[k]
            found = _rectify(m, v) if rectified else (m, v, 1.0, 0.0, 0.0, 1.0)
            for k in range(6):
                out[k, j] = found[k]


@_compiled
def _rectify(m: float, v: float) -> Any:
    """The mean and variance of ``max(0, N(m, v))``, then the derivatives of each by `m` and `v`."""
    if m * m >= 49 * v:
        return (m, v, 1.0, 0.0, 0.0, 1.0) if m > 0 else (0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    s = math.sqrt(v)
    on = 0.5 * math.erfc(-m / s * math.sqrt(0.5))
    density = math.exp(-0.5 * m * m / v) / math.sqrt(2 * math.pi)
    mean = m * on + s * density
    variance = max(0.0, v * on + mean * (m - mean))
    return mean, variance, on, density / (2 * s), 2 * mean * (1 - on), on - mean * density / s


@_compiled
def backward(table: Any, weights: Any, tape: Any, total: Any) -> None:
    """Add to `total` the gradient by the weights, given that by the outputs in ``tape[-1, 6:]``."""
    for i in range(len(table) - 1, -1, -1):
        inputs, units, start, bias, _ = table[i]
        zm, zv, by_zm, by_zv, out = tape[i, 0], tape[i, 1], tape[i, 6], tape[i, 7], tape[i + 1]
        tape[i, 6:] = 0
        for j in range(units):
            by_m = out[6, j] * out[2, j] + out[7, j] * out[4, j]
            by_v = out[6, j] * out[3, j] + out[7, j] * out[5, j]
            row = start + j * inputs
            wm, wv, by_wm, by_wv = (
                weights[0, row:],
                weights[1, row:],
                total[0, row:],
                total[1, row:],
            )
            for k in range(inputs):
                by_wm[k] += by_m * zm[k] + 2 * by_v * wm[k] * zv[k]
                by_wv[k] += by_v * (zm[k] * zm[k] + zv[k])
            for k in range(inputs if i else 0):
                by_zm[k] += by_m * wm[k] + 2 * by_v * wv[k] * zm[k]
                by_zv[k] += by_v * (wv[k] + wm[k] * wm[k])
            if bias >= 0:
                total[0, bias + j] += by_m
                total[1, bias + j] += by_v


@_compiled
def _forward_rows(table: Any, weights: Any, x: Any, tape: Any) -> Any:
    found = np.empty((2, len(x), table[-1, 1]))
    for n in range(len(x)):
        forward(table, weights, x[n], tape)
        found[:, n] = tape[-1, :2, : table[-1, 1]]
    return found


@_compiled
def _pull_rows(table: Any, weights: Any, x: Any, tape: Any, gradient: Any) -> Any:
    total = np.zeros_like(weights)
    for n in range(len(x)):
        forward(table, weights, x[n], tape)
        tape[-1, 6:, : table[-1, 1]] = gradient[:, n]
        backward(table, weights, tape, total)
    return total
