"""The mixture's log density and its gradient in closed form, compiled for the CPU.

Each loop runs over a block of rows, so that it is vectorised.
"""

import math
from typing import Any

import numba
import numpy as np

from dubiety.model.distributions import mixture
from dubiety.model.distributions.compiled import tails
from dubiety.model.distributions.compiled.tails import MILLS, deviate, mills
from dubiety.model.distributions.mixture import (
    ATOMS,
    CONSTANT,
    HIGH,
    LOG_WIDTH,
    LOW,
    NARROW,
    OTHERWISE,
)
from dubiety.runtime import jit
from dubiety.runtime.vectormath import exp, log, tanh

_BLOCK = 256
# What is kept for each component: its log probability of the row, and that one's derivatives.
_VALUE, _BY_LOC, _BY_LEVEL, _BY_CHANGE, _BY_TAIL = range(5)
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@numba.njit(**jit.SUMMING)
def _points(y: Any, loc: Any, precision: Any, tail: Any, out: Any) -> None:
    """Fill `out` from the density, at the middle of each row's interval."""
    real, low, high, log_width = loc.dtype.type, y[0], y[1], y[2]
    value, by_loc, by_level, by_tail = out
    for i in range(len(loc)):
        r = (real(0.5) * (low[i] + high[i]) - loc[i]) * precision[i]
        e, slope = deviate(r, tail, real)
        bend = tail * r * slope * slope
        pull = e * slope + tail * bend
        value[i] = (
            log(slope * precision[i] * real(1 / _ROOT_TWO_PI)) - real(0.5) * e * e + log_width[i]
        )
        by_loc[i], by_level[i] = pull * precision[i], pull * r - real(1)
        by_tail[i] = e * (e - r * slope) / tail - bend * r


@numba.njit(**jit.SUMMING)
def _intervals(y: Any, loc: Any, precision: Any, tail: Any, out: Any) -> None:
    """Overwrite `out` from the distribution function, for the intervals that are not narrow."""
    real, low, high = loc.dtype.type, y[0], y[1]
    value, by_loc, by_level, by_tail = out
    for i in range(len(loc)):
        first, last = (low[i] - loc[i]) * precision[i], (high[i] - loc[i]) * precision[i]
        side = real(1) if first + last > 0 else real(-1)  # mirrored into the upper tail
        near, far = min(side * first, side * last), max(side * first, side * last)
        (a, slope_a), (b, slope_b) = deviate(near, tail, real), deviate(far, tail, real)
        peak = max(a, real(0))  # densities are relative to that at the interval's highest point
        at_a = exp(real(0.5) * (peak - a) * (peak + a)) if a > real(-9) else real(0)
        at_b = (
            exp(real(0.5) * (peak - b) * (peak + b))
            if (b - peak) * (b + peak) < real(81)
            else real(0)
        )
        beyond = mills(abs(a), MILLS, real) * at_a
        mass = (beyond if a > 0 else real(_ROOT_TWO_PI) - beyond) - mills(b, MILLS, real) * at_b
        mass = max(mass, real(1e-12))
        at_a, at_b = at_a / mass, at_b / mass
        wide = (high[i] - low[i]) * precision[i] >= real(NARROW)
        found = log(mass * real(1 / _ROOT_TWO_PI)) - real(0.5) * peak * peak
        moved = side * precision[i] * (at_a * slope_a - at_b * slope_b)
        stretched = at_a * slope_a * near - at_b * slope_b * far
        value[i] = found if wide else value[i]
        by_loc[i] = moved if wide else by_loc[i]
        by_level[i] = stretched if wide else by_level[i]
        by_tail[i] = (at_a * a - at_b * b - stretched) / tail if wide else by_tail[i]


@numba.njit(**jit.SUMMING)
def _component(f: Any, y: Any, settings: Any, has_intervals: bool, out: Any, work: Any) -> None:
    """`f` is the shared location and change, then the component's own."""
    shared_loc, shared_change, own_loc, own_change = f
    real, (base, level, gain, mine, floor, swing, tail) = shared_loc.dtype.type, settings
    rows = len(shared_loc)
    loc, precision, share, slope = work[0, :rows], work[1, :rows], work[2], work[3]
    squeeze = real(1) / swing if swing else real(0)
    for i in range(rows):
        moved = tanh((shared_change[i] + mine * own_change[i]) * squeeze)
        above_floor = exp(level + swing * moved)
        precision[i] = real(1) / (floor + above_floor)
        share[i], slope[i] = above_floor * precision[i], swing * squeeze * (real(1) - moved * moved)
        loc[i] = base + shared_loc[i] + gain * own_loc[i]
    by_level, by_change = out[_BY_LEVEL], out[_BY_CHANGE]
    results = (out[_VALUE], out[_BY_LOC], by_level, out[_BY_TAIL])
    _points(y, loc, precision, tail, results)
    if has_intervals:
        _intervals(y, loc, precision, tail, results)
    for i in range(rows):
        by_level[i] *= share[i]
        by_change[i] = by_level[i] * slope[i]


@numba.njit(**jit.SUMMING)
def _softmax(shares: Any, rows: int, work: Any) -> None:
    real, top, total = shares.dtype.type, work[0], work[1]
    top[:], total[:] = -np.inf, 0
    for j in range(len(shares)):
        own = shares[j]
        for i in range(rows):
            top[i] = max(top[i], own[i])
    for j in range(len(shares)):
        own = shares[j]
        for i in range(rows):
            own[i] = exp(own[i] - top[i])
            total[i] += own[i]
    for j in range(len(shares)):
        own = shares[j]
        for i in range(rows):
            own[i] = own[i] * (real(1) / total[i])


@numba.njit(**jit.SUMMING)
def _pool(y: Any, start: int, weight: Any, parts: Any, shares: Any, owed: Any, work: Any) -> float:
    """The rows' weighted log probability.

    `owed` gets each component's and atom's part of a row's weight, and `shares` the gradient by
    its logit.
    """
    real, rows, count = weight.dtype.type, len(weight), len(parts)
    top, total, exact = work[0], work[1], work[2]
    otherwise, constant = y[OTHERWISE, start:], y[CONSTANT, start:]
    for i in range(rows):
        exact[i] = otherwise[i]
    for j in range(count, len(shares)):
        own, share, possible = owed[j], shares[j], y[ATOMS + j - count, start:]
        for i in range(rows):
            own[i] = share[i] * possible[i]
            exact[i] += own[i]
    for i in range(rows):
        top[i] = real(0) if exact[i] > 0 else real(-np.inf)
    for k in range(count):
        value = parts[k, _VALUE]
        for i in range(rows):
            top[i] = max(top[i], value[i])
    for i in range(rows):  # a row that can be an atom has no density, so its `top` is 0
        total[i] = exact[i]
    for k in range(count):
        own, share, value = owed[k], shares[k], parts[k, _VALUE]
        for i in range(rows):
            own[i] = share[i] * exp(value[i] - top[i]) if value[i] - top[i] > real(-40) else real(0)
            total[i] += own[i]
    found = real(0)
    for i in range(rows):
        found += weight[i] * (top[i] + log(total[i]) + constant[i])
        total[i] = weight[i] / total[i]
        exact[i] = weight[i] - otherwise[i] * total[i]
    for j in range(len(shares)):
        own, share = owed[j], shares[j]
        for i in range(rows):
            own[i] *= total[i]
            share[i] = own[i] - share[i] * exact[i]
    return float(found)


@numba.njit(**jit.SUMMING)
def _collect(part: Any, owed: Any, gain: Any, by_f: Any) -> tuple[float, float]:
    """Pass one component's derivatives on to the outputs, and sum those by its level and tail."""
    shared_loc, shared_change, own_loc, own_change = by_f
    by_loc, by_change, levels, by_tails = (
        part[_BY_LOC],
        part[_BY_CHANGE],
        part[_BY_LEVEL],
        part[_BY_TAIL],
    )
    by_level = by_tail = owed.dtype.type(0)
    for i in range(len(shared_loc)):
        shared_loc[i] += owed[i] * by_loc[i]
        own_loc[i] = gain * owed[i] * by_loc[i]
    for i in range(len(shared_loc)):
        own_change[i] = owed[i] * by_change[i]
        shared_change[i] += own_change[i]
    for i in range(len(shared_loc)):
        by_level += owed[i] * levels[i]
        by_tail += owed[i] * by_tails[i]
    return float(by_level), float(by_tail)


@numba.njit(**jit.SUMMING)
def _add(source: Any, constant: Any, target: Any, rows: int) -> None:
    for i in range(rows):
        target[i] = source[i] + constant


@jit.cached(calls=[mixture, tails], error_model="numpy")
def gradient(
    f: Any,
    y: Any,
    h: Any,
    weight: Any,
    value: Any,
    by_f: Any,
    by_h: Any,
    locs: Any,
    log_scales: Any,
    logits: Any,
    numbers: Any,
) -> None:
    real, count, atoms = f.dtype.type, len(locs), len(logits) - len(locs)
    several, first = count > 1, 2 + atoms
    gain, floor, swing = real(numbers[0] * several), real(numbers[1]), real(numbers[2])
    parts, work = np.empty((count, 5, _BLOCK), f.dtype), np.empty((4, _BLOCK), f.dtype)
    shares, owed = (
        np.empty((len(logits), _BLOCK), f.dtype),
        np.empty((len(logits), _BLOCK), f.dtype),
    )
    by_h[:] = 0
    for start in range(0, f.shape[2], _BLOCK):
        rows = slice(start, start + _BLOCK)
        cells, weights = (y[LOW][rows], y[HIGH][rows], y[LOG_WIDTH][rows]), weight[rows]
        size, widest = len(weights), (cells[1] - cells[0]).max()
        for s in range(len(f)):
            out, by, gate = f[s], by_f[s], 1 / (1 + math.exp(-h[s, -1]))
            tail = real(numbers[3] * gate + numbers[4])
            for k in range(count):
                level, own = log_scales[k] + h[s, k], (first + k) * several
                given = (out[0][rows], out[1][rows], out[own][rows], out[own + count][rows])
                settings = (real(locs[k]), real(level), gain, real(several), floor, swing, tail)
                wide = widest >= NARROW * math.exp(level - swing)
                _component(given, cells, settings, wide, parts[k], work)
                if several:
                    _add(out[own + 2 * count][rows], real(logits[k]), shares[k], size)
                else:
                    shares[k] = logits[k]
            for a in range(atoms):
                _add(out[2 + a][rows], real(logits[count + a]), shares[count + a], size)
            _softmax(shares, size, work)
            value[s] += _pool(y, start, weights, parts, shares, owed, work)
            by[0][rows], by[1][rows] = 0, 0
            for k in range(count):
                own_loc = by[first + k][rows] if several else work[0]
                own_change = by[first + count + k][rows] if several else work[1]
                targets = (by[0][rows], by[1][rows], own_loc, own_change)
                by_level, by_tail = _collect(parts[k], owed[k], gain, targets)
                by_h[s, k] += by_level
                by_h[s, -1] += by_tail * numbers[3] * gate * (1 - gate)
                if several:
                    _add(shares[k], real(0), by[first + 2 * count + k][rows], size)
            for a in range(atoms):
                _add(shares[count + a], real(0), by[2 + a][rows], size)
    for s in range(len(f)):  # the vector logarithm hides a NaN, which the gradient keeps
        value[s] += 0 * by_h[s].sum()
