"""The mean and the two variances of the mixture over draws, by the rule of `Mixed`.

Sums are taken in ``v``, the target in its transform's units, and about a centre for each row.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from dubiety.model.distributions import mixture
from dubiety.model.distributions.compiled import tails
from dubiety.model.distributions.compiled.tails import LOOP, add_johnson
from dubiety.model.distributions.mixture import DEVIATES, WEIGHTS, WINDOW
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import FAR, Transform
from dubiety.runtime.jit import cached
from dubiety.runtime.vectormath import exp, f32

POWERS = (None, 0, 0.25, 0.5, 1)  # those that `_outward` has
_LOGIT = -1.0
_SPACING = DEVIATES[1] - DEVIATES[0]
# Single precision keeps three digits of a spread that is so small a share of the values, and of a
# noise variance that is so small a share of the epistemic one.
_FINEST, _QUIETEST = 3e-4, 1e-3
# The rows of the workspace. The limits of the support and of the window are less the centre.
# From `_V` on, there is one for each of `DEVIATES`.
_CENTRE, _LOW, _HIGH, _START, _END, _FIRST, _SECOND, _WIDTH, _TOTAL, _SIDE, _Z, _V = range(12)


class Scale(NamedTuple):
    """A `Transform` and a `Support`, as numbers."""

    origin: float
    unit: float
    power: float
    reach: float
    bend: float  # the transform's value at `reach`
    slope: float  # of its inverse, beyond that
    centre: float
    scale: float
    step: float
    grid: float  # the support's origin
    low: float
    high: float

    @classmethod
    def of(cls, t: Transform, support: Support) -> "Scale":
        power, logs = _LOGIT if t.power is None else t.power, math.log1p(t.reach)
        bend = math.expm1(power * logs) / power if power else logs
        shape = (power, t.reach, bend, (1 + t.reach) ** (1 - power))
        numbers = (t.origin, t.unit, *shape, t.centre, t.scale)
        if power == 1:  # v is then z itself, which loses nothing to a large centre
            numbers = (t.origin + t.unit * t.centre, t.unit * t.scale, *shape, 0, 1)
        return cls(*map(float, (*numbers, support.step, support.origin, support.low, support.high)))


@numba.njit(**LOOP)
def _outward(loc: Any, scale: Any, stretches: Any, m: Any, values: Any) -> None:
    """Fill a row of `values` with v at ``z = loc + stretch * scale``, for each of `stretches`."""
    centre, gain, rows = f32(m.centre), f32(m.scale), len(loc)
    bend, slope, power, one = f32(m.bend), f32(m.slope), f32(m.power), f32(1)
    for node in range(len(stretches)):
        v, spread = values[node], f32(m.scale * stretches[node])
        if m.power == 1:
            for i in range(rows):
                v[i] = loc[i] + spread * scale[i]
        elif m.power == _LOGIT:
            for i in range(rows):
                v[i] = one / (one + exp(-(centre + gain * loc[i] + spread * scale[i])))
        elif m.power == 0:
            for i in range(rows):
                u = centre + gain * loc[i] + spread * scale[i]
                held = min(abs(u), bend)
                v[i] = math.copysign(exp(held) - one + (abs(u) - held) * slope, u)
        else:
            for i in range(rows):
                u = centre + gain * loc[i] + spread * scale[i]
                held = min(abs(u), bend)
                square = (one + power * held) * (one + power * held)
                bent = square if power == f32(0.5) else square * square
                v[i] = math.copysign(bent - one + (abs(u) - held) * slope, u)


@numba.njit(**LOOP)
def _inward(y: float, m: Any) -> float:
    u = v = (y - m.origin) / m.unit
    if m.power == _LOGIT:
        u = -math.inf if v <= 0 else math.inf if v >= 1 else math.log(v / (1 - v))
    elif m.power != 1:
        held = min(abs(v), m.reach)
        bent = math.expm1(m.power * math.log1p(held)) / m.power if m.power else math.log1p(held)
        u = math.copysign(bent + (abs(v) - held) / m.slope, v)
    return float(min(max((u - m.centre) / m.scale, -FAR), FAR))


@numba.njit(**LOOP)
def _prepare(parts: Any, m: Any, work: Any, stretches: Any, centres: Any) -> bool:
    """Set each row's centre, limits and typical width. True if any has a window of cells to sum.

    A row that single precision cannot resolve gets a centre of NaN.
    """
    loc, scale, shares = parts
    v, other, z, width, total = work[_V], work[_V + 1], work[_Z], work[_WIDTH], work[_TOTAL]
    stretches[0], stretches[1], stretches[2] = 1, -1, 0
    for s in range(len(loc)):
        for k in range(loc.shape[1]):
            own, weight = loc[s, k], shares[s, k]
            _outward(own, scale[s, k], stretches[:2], m, work[_V:])
            for i in range(len(v)):
                width[i] += weight[i] * (v[i] - other[i])
            for i in range(len(v)):
                z[i] += weight[i] * own[i]
                total[i] += weight[i]
    for i in range(len(v)):
        z[i], width[i] = z[i] / total[i], width[i] / total[i]
    _outward(z, z, stretches[2:3], m, work[_V:])
    has_window = False
    for i in range(len(v)):
        centre = m.origin + m.unit * v[i]
        if m.step:
            centre = m.grid + m.step * np.rint((centre - m.grid) / m.step)
        centre = min(max(centre, m.low), m.high)
        work[_CENTRE, i] = (centre - m.origin) / m.unit
        work[_LOW, i], work[_HIGH, i] = (m.low - centre) / m.unit, (m.high - centre) / m.unit
        if m.unit * width[i] < 2 * WINDOW * m.step:
            start = max(centre - WINDOW // 2 * m.step, m.low)
            end = min(start + WINDOW * m.step, m.high)
            work[_START, i], work[_END, i] = (start - centre) / m.unit, (end - centre) / m.unit
            has_window = True
        size = abs(v[i]) + (m.power != _LOGIT and m.power != 1)
        size *= max(1.0, abs(m.centre + m.scale * z[i])) if m.power == 0 else 1.0
        centres[i] = centre if width[i] > _FINEST * size else np.nan
    return has_window


@numba.njit(**LOOP)
def _integrate(component: Any, stretches: Any, m: Any, work: Any, sums: Any) -> None:
    """Add a component's first two moments about the centre, less their part within the window."""
    (loc, scale, weight), first, second = component, work[_FIRST], work[_SECOND]
    centre, low, high, start, end = work[_CENTRE], work[_LOW], work[_HIGH], work[_START], work[_END]
    _outward(loc, scale, stretches, m, work[_V:])
    for i in range(len(loc)):
        first[i], second[i] = 0, 0
    for node in range(len(stretches)):
        v, share = work[_V + node], f32(WEIGHTS[node])
        for i in range(len(v)):
            gap = min(max(v[i] - centre[i], low[i]), high[i])
            within = min(max(gap, start[i]), end[i])
            outside = share * (gap - within)
            first[i] += outside
            second[i] += outside * (gap + within)
    for i in range(len(loc)):
        sums[0][i] += weight[i] * first[i]
        sums[1][i] += weight[i] * second[i]


@numba.njit(**LOOP)
def _count_cells(parts: Any, tail: Any, m: Any, work: Any, centres: Any, sums: Any) -> None:
    """Add the moments within the window, from the probability beyond each edge of its cells.

    That is taken away from the centre, so that no terms cancel.
    """
    loc, scale, shares = parts
    z, side, gaps, beyond, unused = work[_Z], work[_SIDE], work[_V], work[_FIRST], work[_SECOND]
    step = m.step / m.unit
    for cell in range(WINDOW):
        is_needed = False
        for i in range(len(z)):
            edge = work[_START, i] + (cell + 0.5) * step
            counts = edge < work[_END, i] and not math.isnan(centres[i])
            z[i] = _inward(centres[i] + edge * m.unit, m) if counts else 0
            side[i], gaps[i] = math.copysign(counts, edge), edge
            is_needed |= counts
        for s in range(len(loc) * is_needed):
            for i in range(len(z)):
                beyond[i] = 0
            for k in range(loc.shape[1]):
                component = (loc[s, k], scale[s, k], shares[s, k])
                add_johnson((z, side), component, tail[s], (beyond, unused))
            first, second = sums[0, s], sums[1, s]
            for i in range(len(z)):
                first[i] += step * side[i] * beyond[i]
                second[i] += 2 * step * side[i] * gaps[i] * beyond[i]


@cached(**LOOP)
def _pool(means: Any, variances: Any, out: Any) -> None:
    mean, epistemic, aleatoric, share = out[0], out[1], out[2], 1 / len(means)
    for s in range(len(means)):
        for i in range(len(mean)):
            mean[i] += share * means[s, i]
            aleatoric[i] += share * variances[s, i]
    for s in range(len(means)):
        for i in range(len(mean)):
            epistemic[i] += share * (means[s, i] - mean[i]) ** 2


@cached(calls=[tails, mixture], **LOOP)
def _of_mixture(parts: Any, tail: Any, atoms: Any, m: Any, space: Any, out: Any) -> None:
    loc, scale, shares = parts
    draws, count, rows = loc.shape
    work, sums, own, stretches = space
    centres, total = own[0], own[1]
    if _prepare(parts, m, work, stretches, centres):
        _count_cells(parts, tail, m, work, centres, sums)
    for s in range(draws):
        first, second = sums[0, s], sums[1, s]
        rising, growth = math.exp(tail[s] * DEVIATES[0]), math.exp(tail[s] * _SPACING)
        for node in range(len(DEVIATES)):  # sinh(tail * deviate) / tail
            stretches[node], rising = (rising - 1 / rising) / (2 * tail[s]), rising * growth
        for k in range(count):
            _integrate((loc[s, k], scale[s, k], shares[s, k]), stretches, m, work, (first, second))
        for j in range(shares.shape[1]):
            share = shares[s, j]
            for i in range(rows):
                total[i] = share[i] + (total[i] if j else 0)
            for i in range(rows if j >= count else 0):
                gap = (atoms[j - count] - centres[i]) / m.unit
                first[i] += share[i] * gap
                second[i] += share[i] * gap * gap
        for i in range(rows):  # the shares' sum is 1 only to single precision
            first[i] /= total[i]
            second[i] = second[i] / total[i] - first[i] * first[i]
    _pool(sums[0], sums[1], out)
    for i in range(rows):
        mean, epistemic, aleatoric = centres[i] + m.unit * out[0, i], out[1, i], out[2, i]
        is_resolved = _QUIETEST * epistemic <= aleatoric + work[_WIDTH, i] ** 2
        out[0, i] = min(max(mean, m.low), m.high) if is_resolved and mean == mean else np.nan
        out[1, i], out[2, i] = epistemic * m.unit**2, max(aleatoric * m.unit**2, 1e-300)


def of_mixture(parts: Any, tail: np.ndarray, atoms: np.ndarray, m: Scale) -> np.ndarray:
    """The moments ``(3, N)`` of `parts` from `components.of`; NaN where they need more digits."""
    (draws, _, rows), nodes = parts[0].shape, len(DEVIATES)
    work, sums = np.zeros((_V + nodes, rows), f32), np.zeros((2, draws, rows))
    out = np.zeros((3, rows))
    _of_mixture(parts, tail, atoms, m, (work, sums, np.empty((2, rows)), np.empty(nodes)), out)
    return out


def of_location_scale(loc: Any, scale: Any, inflation: Any, shift: float, unit: float) -> Any:
    """Those of ``shift + unit * z``, where a draw's variance is its `inflation` of ``scale**2``."""
    loc, scale, out = (
        loc[:, 0].astype(float),
        scale[:, 0].astype(float),
        np.zeros((3, loc.shape[2])),
    )
    _pool(unit * loc, inflation[:, None] * (unit * scale) ** 2, out)
    out[0] += shift
    return out
