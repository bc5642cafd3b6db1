"""Operations on a stack of chains in torch, each with a compiled form for a single chain.

A formula that uses only these, and arithmetic on each chain's numbers, serves both. Where torch
has numbers ``(C,)`` and vectors ``(C, D)``, a compiled loop has scalars and vectors ``(D,)``.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from dubiety.runtime.jit import SUMMING, instead_of


def where(keep: Tensor, kept: Any, other: Any) -> Any:
    """`kept` for the chains in `keep`, else `other`: tensors, or named tuples of them."""
    if isinstance(kept, Tensor):
        return kept.where(keep if kept.ndim == 1 else keep[:, None], other)
    return kept._make(where(keep, *pair) for pair in zip(kept, other, strict=True))


@instead_of(where)
def _where(keep: bool, kept: Any, other: Any) -> Any:
    return kept if keep else other


def some(truths: Tensor) -> bool:
    return bool(truths.any())


@instead_of(some)
def _some(truth: bool) -> bool:
    return truth


def chance(error: Tensor) -> Tensor:
    """``min(1, exp(-error))``."""
    return (-error).exp_().clamp_(max=1)


@instead_of(chance)
def _chance(error: float) -> float:
    return math.exp(-error) if error > 0 else 1.0


def log_sum(first: Tensor, second: Tensor) -> Tensor:
    """``log(exp(first) + exp(second))``."""
    return first.logaddexp(second)


@instead_of(log_sum)
def _log_sum(first: float, second: float) -> Any:
    return np.logaddexp(first, second)


def finite_or_inf(numbers: Tensor) -> Tensor:
    return numbers.nan_to_num(math.inf, math.inf, math.inf)


@instead_of(finite_or_inf)
def _finite_or_inf(number: float) -> float:
    return number if math.isfinite(number) else math.inf


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Each chain's inner product, summed in float64."""
    return (first * second).sum(1, dtype=torch.float64)


@instead_of(dot, **SUMMING)
def _dot(first: Any, second: Any) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


def plus(first: Tensor, second: Tensor) -> Tensor:
    """The sum of vectors. Numba takes far longer to compile its own operators than these loops."""
    return first + second


@instead_of(plus)
def _plus(first: Any, second: Any) -> Any:
    total = np.empty_like(first)
    for i in range(len(first)):
        total[i] = first[i] + second[i]
    return total


def times(vectors: Tensor, factor: float) -> Tensor:
    return vectors * factor


@instead_of(times)
def _times(vector: Any, factor: float) -> Any:
    product = np.empty_like(vector)
    for i in range(len(vector)):
        product[i] = vector[i] * factor
    return product


@numba.njit
def store(stack: Any, chain: int, vector: Any) -> None:
    """Put one chain's `vector` back in a stack."""
    for i in range(len(vector)):
        stack[chain, i] = vector[i]
