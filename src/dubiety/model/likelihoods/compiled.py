"""Log densities and their gradients in closed form, compiled for the CPU.

In torch it is forty small operations, whose overhead is a fifth of a sampler's step.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from dubiety.runtime.jit import SUMMING, cached
from dubiety.runtime.vectormath import exp, log, tanh

_BLOCK = 1024  # rows summed in the working precision; the blocks are summed in float64


@numba.njit(error_model="numpy")
def _digamma(x: float) -> float:
    total = 0.0
    while x < 16:
        total, x = total - 1 / x, x + 1
    r = 1 / (x * x)
    return total + math.log(x) - 0.5 / x - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))


@numba.njit(**SUMMING)
def _total(weight: Any) -> float:
    """The sum in float64. Numba's own is not vectorised."""
    total = 0.0
    for i in range(len(weight)):
        total += weight[i]
    return total


@numba.njit(**SUMMING)
def _rows(
    loc: Any, offset: Any, y: Any, weight: Any, settings: Any, by_loc: Any, by_offset: Any
) -> tuple[float, float, float]:
    """One target of one state. `tail` is ``1 / df``: zero for normal noise.

    Normal noise of one scale has no `offset`, and gets a loop of its own with no exp or log in it.
    """
    real, (level, floor, swing, tail) = y.dtype.type, settings
    one, value, by_level, by_tail = real(1), real(0), real(0), real(0)
    squeeze, moves = (one / swing, one) if swing else (real(0), real(0))
    power, normal = ((one / tail + one) / real(2), real(0)) if tail else (real(0), real(0.5))
    for i in range(len(y)):
        moved = real(0) if offset is None else tanh(offset[i] * squeeze)
        above_floor = exp(level + swing * moved)
        precision = one / (floor + above_floor)
        z = (y[i] - loc[i]) * precision
        crowding = one if offset is None else one + tail * z * z
        pull, excess = z * (one + tail) / crowding, log(crowding)
        stretch = pull * z - one
        by_log_scale = weight[i] * stretch * above_floor * precision
        by_offset[i] = moves * by_log_scale * (one - moved * moved)
        by_loc[i] = weight[i] * pull * precision
        by_level += by_log_scale
        by_tail += weight[i] * (tail * stretch - excess)
        value += weight[i] * (log(precision) - power * excess - normal * z * z)
    # The vector logarithm turns NaN into a number, but the gradient carries it through.
    return value if math.isfinite(by_level) else real(math.nan), by_level, by_tail


@cached(error_model="numpy")
def location_scale(
    f: Any,
    y: Any,
    h: Any,
    weight: Any,
    value: Any,
    by_f: Any,
    by_h: Any,
    base: Any,
    floor: Any,
    levels: Any,
    swing: Any,
    df: Any,
) -> None:
    """`df` is 0 if `h` ends with it."""
    real, targets = f.dtype.type, len(y)
    unused = np.empty_like(y[0])  # stands in for the offsets' gradient, where there are none
    count = targets * _total(weight)
    for s in range(len(f)):
        degrees = df if df else 2 + math.exp(h[s, -1])
        by_h[s], by_df = 0, 0.0
        for t in range(targets):
            place, second = min(t, levels - 1), len(f[s]) - targets + t
            level = real(base[t] + (h[s, place] if levels else 0))
            by_offset = by_f[s, second] if second > t else unused
            settings = (level, real(floor[t]), real(swing), real(1 / degrees))
            for start in range(0, y.shape[1], _BLOCK):
                rows = slice(start, start + _BLOCK)
                rest = (y[t][rows], weight[rows], settings, by_f[s, t][rows], by_offset[rows])
                if swing or not math.isinf(df):
                    part, by_level, by_tail = _rows(f[s, t][rows], f[s, second][rows], *rest)
                else:
                    part, by_level, by_tail = _rows(f[s, t][rows], None, *rest)
                if levels:
                    by_h[s, place] += by_level
                value[s] += part
                by_df += by_tail
        half = degrees / 2
        peak = (
            0
            if math.isinf(df)
            else math.lgamma(half + 0.5) - math.lgamma(half) - math.log(half) / 2
        )
        value[s] += count * (peak - math.log(2 * math.pi) / 2)
        if not df:
            normaliser = count * (_digamma(half + 0.5) - _digamma(half))
            by_h[s, -1] = (degrees - 2) / 2 * (normaliser + by_df)


@cached(fastmath={"contract", "reassoc", "nsz"}, error_model="numpy")
def categorical(f: Any, y: Any, h: Any, weight: Any, value: Any, by_f: Any, by_h: Any) -> None:
    """One label for each row."""
    real, label, rows = f.dtype.type, y[0], len(weight)
    top, total = np.empty_like(weight), np.empty_like(weight)
    for s in range(len(f)):
        for i in range(rows):
            top[i], total[i] = f[s, 0, i], 0
        for logit in f[s]:
            for i in range(rows):
                top[i] = max(top[i], logit[i])
        for c in range(f.shape[1]):
            for i in range(rows):
                by_f[s, c, i] = exp(f[s, c, i] - top[i])
                total[i] += by_f[s, c, i]
        for c in range(f.shape[1]):
            fit = 0.0
            for i in range(rows):
                chosen = weight[i] if label[i] == real(c) else real(0)
                by_f[s, c, i] = chosen - weight[i] * by_f[s, c, i] / total[i]
                fit += chosen * (f[s, c, i] - top[i] - log(total[i]))
            value[s] += fit


class Kernel(NamedTuple):
    """A `function` with the arguments of `categorical`, and then its own `settings`."""

    function: Any
    settings: tuple[Any, ...] = ()

    def __call__(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The value and the two gradients. The function takes arrays with rows last."""
        outputs = np.ascontiguousarray(f.numpy().transpose(0, 2, 1))
        targets, hyper = np.ascontiguousarray(y.numpy().T), h.numpy().copy()
        weights = np.ones_like(targets[0]) if weight is None else weight.contiguous().numpy()
        value, by_f, by_h = np.zeros(len(outputs)), np.empty_like(outputs), np.empty_like(hyper)
        self.function(outputs, targets, hyper, weights, value, by_f, by_h, *self.settings)
        return (
            torch.from_numpy(value),
            torch.from_numpy(by_f.transpose(0, 2, 1)),
            torch.from_numpy(by_h),
        )
