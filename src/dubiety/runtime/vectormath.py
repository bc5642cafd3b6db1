"""Elementary functions for Numba loops, written so that LLVM vectorises them.

Numba's own are scalar library calls. Single precision uses the approximations below, good to a
few units in 1e-7; double precision keeps the library's.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

# Fused multiply-adds only: reassociation would let a row's value depend on its lane.
_OPTIONS: Any = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True}
f32 = np.float32

_EXP2_SERIES = tuple(f32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
_ATANH_SERIES = tuple(f32(2 / n) for n in (9, 7, 5, 3, 1))
# Abramowitz and Stegun, formula 7.1.26.
_ERFC = tuple(map(f32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)))
_ROOT_HALF_BITS = int(f32(math.sqrt(0.5)).view(np.int32))


def _typed_bitcast(_: Any, value: Any) -> Any:
    """The bits of a float32 as an int32, or the other way round."""
    result = types.int32 if value == types.float32 else types.float32

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value), generate


_reinterpret: Any = intrinsic(_typed_bitcast)


def exp(x: Any) -> Any:
    return math.exp(x)


def _exp32(x: Any) -> Any:
    # The clamp keeps results, and products of them, clear of overflow and of denormals.
    power = min(max(x * f32(1 / math.log(2)), f32(-60)), f32(60))
    whole = np.rint(power)
    value = f32(0)
    for coefficient in _EXP2_SERIES:
        value = value * (power - whole) + coefficient
    return value * _reinterpret(np.int32((np.int32(whole) + 127) << 23))


def log(x: Any) -> Any:
    return math.log(x)


def _log32(x: Any) -> Any:
    bits = _reinterpret(x)
    power = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> 23)
    mantissa = _reinterpret(np.int32(bits - (power << 23)))  # between 1/sqrt(2) and sqrt(2)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    series = f32(0)
    for coefficient in _ATANH_SERIES:
        series = series * ratio * ratio + coefficient
    return series * ratio + f32(power) * f32(math.log(2))


def tanh(x: Any) -> Any:
    return math.tanh(x)


def _tanh32(x: Any) -> Any:
    return f32(1) - f32(2) / (f32(1) + exp(x + x))


def normal_cdf(x: Any) -> Any:
    return 0.5 * math.erfc(-x / math.sqrt(2))


def _normal_cdf32(x: Any) -> Any:
    t = f32(1) / (f32(1) + f32(0.3275911 / math.sqrt(2)) * abs(x))
    series = f32(0)
    for coefficient in _ERFC:
        series = (series + coefficient) * t
    tail = f32(0.5) * series * exp(f32(-0.5) * x * x)
    return f32(1) - tail if x > 0 else tail


def _by_precision(double: Any, single: Any) -> None:
    def choose(x: Any) -> Any:
        return single if x.bitwidth == 32 else double

    overload(double, jit_options=_OPTIONS)(choose)


_by_precision(exp, _exp32)
_by_precision(log, _log32)
_by_precision(tanh, _tanh32)
_by_precision(normal_cdf, _normal_cdf32)
