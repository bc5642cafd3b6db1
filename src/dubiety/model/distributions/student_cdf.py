"""The distribution function of Student's t, for many values at each of a few degrees of freedom.

A mixture's quantiles call it millions of times, which would take SciPy's version 20 times as
long. The log of the tail is smooth and nearly straight in ``log(1 + |z|)``, so cubic pieces
through SciPy's values match them to about 1e-8.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy import special
from scipy.interpolate import CubicSpline
from torch import Tensor

_PIECES, _REACH = 384, 16.0


@lru_cache(maxsize=8)
def _coefficients(dfs: tuple[float, ...]) -> Tensor:
    """Cubic coefficients ``(4, len(dfs), pieces)``, highest power first."""
    knots = np.arange(_PIECES + 1.0)
    z = np.expm1(_REACH * (knots / _PIECES) ** 2)
    tails = special.stdtr(np.array(dfs), -z[:, None])
    spline = CubicSpline(knots, np.log(np.maximum(tails, 1e-300)))
    return torch.from_numpy(spline.c).mT.contiguous()


def cdf(z: Tensor, df: Tensor) -> Tensor:
    """``P(t <= z)`` for `z` of shape ``(S, ...)``, with one of `df` for each of the ``S``."""
    return looked_up(z, table_for(df).to(z))


def table_for(df: Tensor) -> Tensor:
    return _coefficients(tuple(df.flatten().tolist()))


def looked_up(z: Tensor, table: Tensor) -> Tensor:
    """`cdf`, with the `table_for` its degrees of freedom."""
    flat = z.reshape(len(z), -1)
    place = flat.abs().add_(1).log_().clamp_(max=_REACH).mul_(_PIECES**2 / _REACH).sqrt_()
    piece = place.long().clamp_(0, _PIECES - 1)
    place -= piece
    log_tail = table[0].gather(1, piece)
    for coefficient in table[1:]:
        log_tail = coefficient.gather(1, piece).addcmul_(log_tail, place)
    # The tail, or 1 less it. On random signs, `where` would take several times as long.
    return log_tail.exp_().copysign(flat).neg_().add_(~flat.signbit()).reshape(z.shape)
