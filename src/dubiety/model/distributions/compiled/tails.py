"""Tail probabilities and densities of a mixture's components, for Numba loops."""

import math
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.unsafe import ndarray
from scipy import special

from dubiety.runtime.jit import FUSING
from dubiety.runtime.vectormath import exp, f32, log

# For a loop over rows. It allocates nothing, so it needs no reference counts, and compiles sooner.
LOOP: Any = FUSING | {"_nrt": False}
_ROOT_TWO_PI = math.sqrt(2 * math.pi)
_STUDENT_TERMS = 19
_as_tuple: Any = ndarray.to_fixed_tuple


def _series(ratio: Any, terms: int) -> np.ndarray:
    """``ratio(x) / t``, where ``t = 4 / (4 + x)``, in falling powers of ``2 t - 1``."""
    nodes = np.polynomial.chebyshev.chebpts1(terms)
    t = (nodes + 1) / 2
    return np.linalg.solve(np.vander(nodes), (ratio(4 / t - 4) / t).T).T


# Mills' ratio, to 1e-9: the normal tail beyond x, over the density there.
MILLS = tuple(_series(lambda x: _ROOT_TWO_PI / 2 * special.erfcx(x / math.sqrt(2)), 13).tolist())


def student_series(df: np.ndarray) -> np.ndarray:
    """For each of `df`, the series of its Mills' ratio over ``1 + x**2 / df``, to 1e-6.

    The density's height at zero follows the series.
    """
    df = df[:, None]
    peak = np.exp(-special.betaln(df / 2, 0.5)) / np.sqrt(df)

    def ratio(x: np.ndarray) -> np.ndarray:
        near, far = x.clip(max=20), x.clip(min=20)  # far out, the tail itself would underflow
        exact = special.stdtr(df, -near) / peak * np.exp((df - 1) / 2 * np.log1p(near**2 / df))
        expansion = 1.0
        for k in (7, 5, 3, 1):
            expansion = 1 - k * df / (df + k + 1) / far**2 * expansion
        return np.where(x < 20, exact, expansion / far)

    return np.hstack([_series(ratio, _STUDENT_TERMS), peak]).astype(f32)


def _typed_polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule for a tuple, unrolled: around a long inner loop, LLVM would not vectorise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = cgutils.unpack_tuple(builder, arguments[1])
        total, *rest = (context.cast(builder, term, coefficients.dtype, x) for term in terms)
        for term in rest:
            product = builder.fmul(total, arguments[0], flags=["contract"])
            total = builder.fadd(product, term, flags=["contract"])
        return total

    return x(x, coefficients), generate


_polynomial: Any = intrinsic(_typed_polynomial)


@numba.njit(**FUSING)
def mills(x: Any, series: Any, real: Any) -> Any:
    """The ratio at ``x >= 0``, from its `series`."""
    t = real(4) / (real(4) + x)
    return _polynomial(t + t - real(1), series) * t


@numba.njit(**FUSING)
def deviate(r: Any, tail: Any, real: Any) -> tuple[Any, Any]:
    """``asinh(tail r) / tail``, and its derivative."""
    x = abs(tail * r)
    root = np.sqrt(real(1) + x * x)
    size = log(x + root) if x > real(0.01) else x - x * x * x * real(1 / 6)
    return (size if r > 0 else -size) / tail, real(1) / root


@numba.njit(**LOOP)
def add_johnson(point: Any, component: Any, tail: Any, sums: Any) -> None:
    """Add a component's weighted probability of lying beyond a point, and its density there.

    `point` is each row's z, and its side: 1 for the probability above z, and -1 for that below.
    """
    (z, side), (loc, scale, weight), (beyond, density) = point, component, sums
    for i in range(len(z)):
        precision = f32(1) / scale[i]
        e, slope = deviate(side[i] * (z[i] - loc[i]) * precision, tail, f32)
        height = f32(1 / _ROOT_TWO_PI) * exp(f32(-0.5) * e * e) if abs(e) < f32(9) else f32(0)
        outer = height * mills(abs(e), MILLS, f32)
        beyond[i] += weight[i] * (outer if e > 0 else f32(1) - outer)
        density[i] += weight[i] * height * slope * precision


@numba.njit(**LOOP)
def add_student(point: Any, component: Any, df: Any, found: Any, sums: Any) -> None:
    """As `add_johnson`, for Student's t. `found` is its row of `student_series`."""
    (z, side), (loc, scale, weight), (beyond, density) = point, component, sums
    series, peak = _as_tuple(found, _STUDENT_TERMS), found[_STUDENT_TERMS]
    power, inverse = f32(0.5) * (f32(1) - df), f32(1) / df
    for i in range(len(z)):
        precision = f32(1) / scale[i]
        t = side[i] * (z[i] - loc[i]) * precision
        excess = t * t * inverse
        crowding = f32(1) + excess
        sparsity = f32(1) / crowding
        level = power * (log(crowding) + (excess - (crowding - f32(1))) * sparsity)  # log1p
        height = peak * exp(level) if level > f32(-40) else f32(0)
        outer = height * mills(abs(t), series, f32)
        beyond[i] += weight[i] * (outer if t > 0 else f32(1) - outer)
        density[i] += weight[i] * height * sparsity * precision
