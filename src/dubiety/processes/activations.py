"""``E[phi(u) phi(v)]`` for zero-mean normal ``u`` and ``v``: what one layer does to a kernel."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dubiety.network.trace import DenseLayer

_TERMS = 20  # of the Hermite series; even
_NODES, _REACH = 400, 12.0  # of the quadrature's grid, and its ends in standard deviations


def function(layer: DenseLayer) -> Callable[[Tensor], Tensor]:
    """The activation that follows `layer`."""
    if (name := layer.activation) is None:
        return lambda x: x
    home = functional if hasattr(functional, name) and name not in ("tanh", "sigmoid") else torch
    return lambda x: getattr(home, name)(x, *layer.settings, **dict(layer.options))


def is_analytic(layer: DenseLayer) -> bool:
    return layer.activation in (None, "relu", "erf")


def second_moment(layer: DenseLayer, variance: Tensor) -> Tensor:
    """``E[phi(u)**2]`` ``(N,)``."""
    match layer.activation:
        case None:
            return variance
        case "relu":
            return variance / 2
        case "erf":
            return 2 / math.pi * (variance / (variance + 0.5)).asin()
    nodes, weights, _ = _quadrature(variance.device)
    return function(layer)(_root(variance)[:, None] * nodes).square() @ weights


def cross_moment(layer: DenseLayer, covariance: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``E[phi(u) phi(v)]`` ``(N, M)``, given variances `left` ``(N,)`` and `right` ``(M,)``."""
    if layer.activation is None:
        return covariance
    if layer.activation == "erf":  # Williams 1997
        squeeze = torch.outer((left + 0.5).rsqrt(), (right + 0.5).rsqrt())
        return 2 / math.pi * (covariance * squeeze).clamp(-1, 1).asin()
    left, right = _root(left), _root(right)
    if layer.activation == "relu":  # Cho and Saul 2009
        size = torch.outer(left, right)
        # The angle's own derivative cancels, and on the diagonal it is infinite.
        cosine = (covariance.detach() / size.detach()).clamp_(-1, 1)
        sine = cosine.square().neg_().add_(1).sqrt_().div_(2 * math.pi)
        return torch.addcmul(size * sine, covariance, cosine.neg_().acos_().div_(2 * math.pi))
    correlation = covariance / torch.outer(left, right)
    return _Series.apply(correlation, _hermite(layer, left), _hermite(layer, right))


def _root(variance: Tensor) -> Tensor:
    """The square root, with a finite gradient at zero."""
    return variance.clamp(min=1e-100).sqrt()


# The power of the correlation in each term: the series, then its even and its odd remainder.
_POWERS = (*range(_TERMS), 2 * _TERMS, 2 * _TERMS + 1)


def _hermite(layer: DenseLayer, std: Tensor) -> Tensor:
    """Coefficients ``(N, terms)`` for Mehler's formula, ``sum of a_k(u) a_k(v) correlation**k``.

    What the series leaves out goes into two last terms, so the variances come out exact and the
    kernel stays positive definite.
    """
    nodes, weights, basis = _quadrature(std.device)
    values = function(layer)(std[:, None] * nodes)
    series, mirrored = values * weights @ basis, values.flip(1)
    rest = [
        (part / 2).square() @ weights - series[:, parity::2].square().sum(1)
        for parity, part in enumerate((values + mirrored, values - mirrored))
    ]
    return torch.cat([series, _root(torch.stack(rest, 1))], 1)


class _Series(torch.autograd.Function):
    """Mehler's sum. Autograd would keep three matrices for each of its terms."""

    @staticmethod
    def forward(ctx: Any, correlation: Tensor, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(correlation := correlation.clamp(-1, 1), left, right)
        total = torch.outer(left[:, -1], right[:, -1])
        for k in range(len(_POWERS) - 2, -1, -1):
            gap = _POWERS[k + 1] - _POWERS[k]
            total.mul_(correlation if gap == 1 else correlation**gap).addr_(left[:, k], right[:, k])
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        correlation, left, right = ctx.saved_tensors
        slope, weighted = torch.zeros_like(gradient), gradient.clone()
        by_left, by_right = [weighted @ right[:, 0]], [left[:, 0] @ weighted]
        for k, power in enumerate(_POWERS[1:], 1):
            if (gap := power - _POWERS[k - 1]) > 1:
                weighted *= correlation ** (gap - 1)
            slope.addcmul_(weighted * right[:, k], left[:, k, None], value=power)
            weighted *= correlation
            by_left.append(weighted @ right[:, k])
            by_right.append(left[:, k] @ weighted)
        return slope, torch.stack(by_left, 1), torch.stack(by_right, 1)


@cache
def _quadrature(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes and weights for a standard normal, and orthonormal Hermite polynomials at the nodes.

    The nodes crowd about zero, where an activation bends.
    """
    with torch.inference_mode(False):
        t = torch.linspace(-1, 1, _NODES, dtype=torch.float64, device=device) * 4
        nodes = _REACH * t.sinh() / math.sinh(4)
        weights = (-nodes.square() / 2).exp() * t.cosh()
        basis = [torch.ones_like(nodes), nodes]
        for k in range(1, _TERMS - 1):
            basis.append((nodes * basis[k] - math.sqrt(k) * basis[k - 1]) / math.sqrt(k + 1))
        return nodes, weights / weights.sum(), torch.stack(basis, 1)
