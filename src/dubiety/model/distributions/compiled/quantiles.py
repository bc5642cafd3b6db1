"""Quantiles of the mixture over draws, by the safeguarded Newton's method of `pooling.newton`."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from dubiety.model.distributions.compiled import tails
from dubiety.model.distributions.compiled.tails import LOOP, add_johnson, add_student
from dubiety.runtime.jit import cached
from dubiety.runtime.vectormath import f32

_TILE, _MOST_STEPS = 128, 200
# The rows of the workspace in single precision, and those of the one in double.
_Z, _SIDE, _BEYOND, _DENSITY = range(4)
_TOTAL, _MEAN, _SPREAD, _LEFT, _GOAL, _LOW, _HIGH, _LAST, _REACH = range(9)


@numba.njit(**LOOP)
def _evaluate(parts: Any, start: int, stop: int, work: Any) -> None:
    """Sum the components' probabilities beyond each row's z, and their densities."""
    loc, scale, shares, tail, series = parts
    point = (work[_Z, : stop - start], work[_SIDE, : stop - start])
    sums = (work[_BEYOND], work[_DENSITY])
    for i in range(stop - start):
        work[_BEYOND, i], work[_DENSITY, i] = 0, 0
    for s in range(len(loc)):
        for k in range(loc.shape[1]):
            component = (loc[s, k, start:], scale[s, k, start:], shares[s, k, start:])
            if len(series):
                add_student(point, component, tail[s], series[s], sums)
            else:
                add_johnson(point, component, tail[s], sums)


@numba.njit(**LOOP)
def _summarise(parts: Any, start: int, stop: int, state: Any) -> None:
    """The components' summed weight, and a rough mean and spread for the first guess."""
    total, mean, spread = state[_TOTAL], state[_MEAN], state[_SPREAD]
    for i in range(stop - start):
        total[i], mean[i], spread[i] = 0, 0, 0
    for s in range(len(parts[0])):
        for k in range(parts[0].shape[1]):
            loc, scale, weight = (
                parts[0][s, k, start:],
                parts[1][s, k, start:],
                parts[2][s, k, start:],
            )
            for i in range(stop - start):
                w, z = np.float64(weight[i]), np.float64(loc[i])
                total[i] += w
                mean[i] += w * z
                spread[i] += w * (z * z + scale[i] * scale[i])
    for i in range(stop - start):
        mean[i] /= total[i]
        spread[i] = math.sqrt(max(spread[i] / total[i] - mean[i] ** 2, 1e-14 * mean[i] ** 2))


@numba.njit(**LOOP)
def _step(i: int, work: Any, state: Any) -> bool:
    """Move one row's z, which is mirrored so that its tail is the upper. True if it has settled."""
    x, share = np.float64(work[_SIDE, i] * work[_Z, i]), work[_BEYOND, i] / state[_TOTAL, i]
    miss = (math.log(share / (1 - share)) if share < 1 else math.inf) - state[_GOAL, i]
    state[_LOW if miss > 0 else _HIGH, i] = x
    low, high, reach = state[_LOW, i], state[_HIGH, i], state[_REACH, i]
    moved = x + miss * (1 - share) * work[_BEYOND, i] / work[_DENSITY, i]
    is_open = high - low == math.inf
    helps = low <= moved <= high and abs(miss) < 0.9 * state[_LAST, i]
    helps = helps and not (is_open and abs(moved - x) > reach)
    if not helps:
        moved = x + math.copysign(reach, miss) if is_open else (low + high) / 2
        state[_REACH, i] = 4 * reach
    state[_LAST, i] = abs(miss) if helps else math.inf
    work[_Z, i] = work[_SIDE, i] * moved
    # The error after a Newton step is about the square of the miss before it.
    return bool((helps and abs(miss) < 1e-3) or f32(moved) == f32(x))


def solve(parts: Any, atoms: np.ndarray, levels: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Each level's z ``(Q, N)``, and the number of the atom that it falls on instead, or -1.

    `parts` are the arrays of `components.of`, then each draw's tail or degrees of freedom, and
    for the latter their series. `atoms` are values of z. A row that does not settle gets NaN.
    """
    shape = (len(levels), parts[0].shape[2])
    found, chosen = np.empty(shape), np.empty(shape, np.int64)
    work, state = np.empty((4, _TILE), f32), np.empty((9, _TILE))
    _solve(parts, atoms, np.array(levels, float), (work, state), found, chosen)
    return found, chosen


@cached(calls=[tails], **LOOP)
def _solve(parts: Any, atoms: Any, levels: Any, space: Any, found: Any, chosen: Any) -> None:
    (work, state), shares, draws, count = space, parts[2], len(parts[0]), parts[0].shape[1]
    left, goal = state[_LEFT], state[_GOAL]
    for start in range(0, found.shape[1], _TILE):
        stop = min(start + _TILE, found.shape[1])
        rows = stop - start
        _summarise(parts, start, stop, state)
        for q in range(len(levels)):
            result, atom = found[q, start:], chosen[q, start:]
            # Probability is counted from the nearer end, where single precision is exact enough.
            end, share = (1, 1 - levels[q]) if levels[q] > 0.5 else (-1, levels[q])
            for i in range(rows):
                left[i], result[i], atom[i] = share * draws, np.nan, -1
            for passed in range(len(atoms)):
                a = passed if end < 0 else len(atoms) - 1 - passed
                for i in range(rows):
                    work[_Z, i], work[_SIDE, i] = atoms[a], end
                _evaluate(parts, start, stop, work)
                for i in range(rows):
                    mass = 0.0
                    for s in range(draws):
                        mass += shares[s, count + a, start + i]
                    if atom[i] < 0 and left[i] > work[_BEYOND, i] + mass:
                        left[i] -= mass
                    elif atom[i] < 0 and left[i] > work[_BEYOND, i]:
                        result[i], atom[i] = 0, a
            unsettled = 0
            for i in range(rows):
                level = left[i] / state[_TOTAL, i]
                outer = max(min(level, 1 - level), 1e-15)
                side, goal[i] = -end if level > 0.5 else end, math.log(outer / (1 - outer))
                work[_Z, i] = state[_MEAN, i] - side * state[_SPREAD, i] * goal[i] / 1.7
                work[_SIDE, i], state[_LOW, i], state[_HIGH, i] = side, -math.inf, math.inf
                state[_LAST, i], state[_REACH, i] = math.inf, 2 * state[_SPREAD, i]
                unsettled += atom[i] < 0
            for _ in range(_MOST_STEPS):
                if not unsettled:
                    break
                _evaluate(parts, start, stop, work)
                for i in range(rows):
                    if math.isnan(result[i]) and _step(i, work, state):
                        result[i] = work[_Z, i]
                        unsettled -= 1
