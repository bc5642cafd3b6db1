"""Running torch formulas with only the operations that ONNX Runtime has in float64.

The exporter also rounds Python's floats to float32, and drops a sum with 1e-9 or a product with
1.000001 as if it did nothing. So such numbers are handed to it as tensors.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "gt", "ge", "lt", "le", "eq", "ne"}
_ARITHMETIC |= {"radd", "rsub", "rmul", "iadd", "isub", "imul", "idiv", "itruediv"}


def portably() -> AbstractContextManager[Any]:
    """A block whose torch calls are replaced by portable ones, if it is being exported."""
    return Portable() if torch.compiler.is_exporting() else nullcontext()


class Portable(TorchFunctionMode):
    """Replaces calls by their names, as functions or methods, and in place or not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called, options = getattr(func, "__name__", ""), kwargs or {}
        name = called.strip("_").removeprefix("special_").removeprefix("linalg_")
        if name in _ARITHMETIC and len(args) == 2 and isinstance(args[0], Tensor):
            return func(args[0], _exact(args[1], args[0]), **options)
        if name not in _FORMS:
            return func(*args, **options)
        result = _FORMS[name](*args, **options)
        return args[0].copy_(result) if called == f"{name}_" else result


def _exact(value: Any, like: Tensor) -> Any:
    """`value`, as a tensor if it is a float that would not survive beside `like`."""
    if not isinstance(value, float) or like.dtype != torch.float64:
        return value
    if math.isinf(value) or (abs(value) < 2**14 and value * 2**10 % 1 == 0):
        return value
    return like.new_tensor([value] if like.ndim else value)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        x = x.clamp(min=_exact(min, x))
    return x if max is None else x.clamp(max=_exact(max, x))


def _nan_to_num(x: Tensor) -> Tensor:
    largest = torch.finfo(x.dtype).max
    return _clamp(x.masked_fill(x.isnan(), 0), -largest, largest)


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    if not decimals:
        return x.round()
    factor = x.new_tensor(10.0**decimals)
    return (x * factor).round() / factor


def _copysign(x: Tensor, sign: Tensor) -> Tensor:
    size = x.abs()
    return torch.where(sign < 0, -size, size)


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    root = torch.where(size < 2.0**30, (size * size + 1).sqrt(), size)
    return (size + root).log() * x.sign()


def _sinh(x: Tensor) -> Tensor:
    rise = x.exp()
    return (rise - rise.reciprocal()) / 2


def _erfc(x: Tensor) -> Tensor:
    """To 1e-7, which is the precision of float32."""
    return 1 - x.float().erf().to(x.dtype)


def _ndtri(q: Tensor) -> Tensor:
    """The normal quantile: Abramowitz and Stegun's 26.2.23, then a step of Newton's method."""
    tail = q.minimum(1 - q)
    t = (-2 * tail.log()).sqrt()
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    z = t - above / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    step = (_erfc(z * math.sqrt(0.5)) / 2 - tail) * (z * z / 2).exp() * math.sqrt(2 * math.pi)
    return _copysign(torch.where(z < 3.5, z + step, z), q - 0.5)  # `_erfc` is too coarse beyond


def _lgamma(x: Tensor) -> Tensor:
    """For positive `x`: Stirling's series at ``x + 6``, brought back by the recurrence."""
    y, ends = x + 6, x * (x + 5)
    inverse = (y * y).reciprocal()
    series = (1 - inverse * (1 - inverse * 2 / 7) / 30) / (12 * y)
    constant = _exact(math.log(2 * math.pi) / 2, x)
    return (y - 0.5) * y.log() - y + constant + series - (ends * (ends + 4) * (ends + 6)).log()


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


def _cholesky_ex(matrices: Tensor) -> tuple[Tensor, None]:
    """By outer products, a column at a time."""
    columns, index = [], torch.arange(matrices.shape[-1], device=matrices.device)
    for j in range(matrices.shape[-1]):
        pivot = _clamp(matrices[..., j, j, None], 1e-300).sqrt()
        column = (matrices[..., j] / pivot).masked_fill(index < j, 0)
        matrices = matrices - column[..., None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, -1), None


_FORMS: dict[str, Callable[..., Any]] = {
    "asinh": _asinh,
    "cholesky_ex": _cholesky_ex,
    "clamp": _clamp,
    "copysign": _copysign,
    "entr": lambda p: -p * _clamp(p, torch.finfo(p.dtype).tiny).log(),
    "erfc": _erfc,
    "lgamma": _lgamma,
    "log_sigmoid": _log_sigmoid,
    "nan_to_num": _nan_to_num,
    "ndtri": _ndtri,
    "round": _round,
    "signbit": lambda x: x < 0,
    "sinh": _sinh,
    "take": lambda x, index: x.flatten()[index],
}
