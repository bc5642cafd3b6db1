"""From a network's outputs to the locations, scales and shares of a mixture."""

from typing import Any, NamedTuple

import numpy as np

from dubiety.model.distributions.compiled import tails
from dubiety.runtime.jit import cached
from dubiety.runtime.vectormath import exp, f32, tanh


class Head(NamedTuple):
    """How outputs become components. The fields are those of `likelihoods.Mixture`."""

    locs: np.ndarray
    log_scales: np.ndarray
    logits: np.ndarray
    gain: float
    floor: float
    swing: float


def of(f: np.ndarray, levels: np.ndarray, head: Head) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The locations and scales ``(S, K, N)`` and shares ``(S, K + A, N)``, for `f` ``(S, O, N)``.

    `levels` ``(S, K)`` are added to the log scales.
    """
    draws, _, rows = f.shape
    loc, scale = (np.empty((draws, len(head.locs), rows), f32) for _ in range(2))
    shares = np.empty((draws, len(head.logits), rows), f32)
    _fill(np.ascontiguousarray(f), levels, head, loc, scale, shares, np.empty((2, rows), f32))
    return loc, scale, shares


@cached(calls=[tails], **tails.LOOP)
def _fill(f: Any, levels: Any, head: Any, loc: Any, scale: Any, shares: Any, work: Any) -> None:
    count, rows = loc.shape[1], f.shape[2]
    first, several = 2 + shares.shape[1] - count, count > 1
    gain, mine, floor, swing = (
        f32(head.gain * several),
        f32(several),
        f32(head.floor),
        f32(head.swing),
    )
    squeeze, change = (f32(1) / swing, 1) if swing else (f32(0), 0)
    top, total = work[0], work[1]
    for s in range(len(f)):
        for k in range(count):
            base, level = f32(head.locs[k]), f32(head.log_scales[k] + levels[s, k])
            own, own_change = (first + k, first + count + k) if several else (0, 0)
            shared, mover, offsets, changes = f[s, 0], f[s, change], f[s, own], f[s, own_change]
            locs, scales = loc[s, k], scale[s, k]
            for i in range(rows):
                locs[i] = shared[i] + gain * offsets[i] + base
            for i in range(rows):
                moved = tanh((mover[i] + mine * changes[i]) * squeeze)
                scales[i] = exp(level + swing * moved) + floor
        for i in range(rows):
            top[i], total[i] = -np.inf, 0
        for j in range(shares.shape[1]):
            source = 2 + j - count if j >= count else (first + 2 * count + j) * several
            odds, share, logit = f[s, source], shares[s, j], f32(head.logits[j])
            moves = f32(1) if j >= count else mine
            for i in range(rows):
                share[i] = moves * odds[i] + logit
                top[i] = max(top[i], share[i])
        for j in range(shares.shape[1]):
            share = shares[s, j]
            for i in range(rows):
                share[i] = exp(share[i] - top[i])
                total[i] += share[i]
        for j in range(shares.shape[1]):
            share = shares[s, j]
            for i in range(rows):
                share[i] /= total[i]
