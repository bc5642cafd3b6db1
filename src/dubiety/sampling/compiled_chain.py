"""One chain of minibatch Hamiltonian steps, with no Python between them.

The masses follow the gradient's mean square, as in Springenberg et al. (2016). For a sum over
`n` batches, that is `n` times the likelihood's curvature, whether or not `n` is 1.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from dubiety.model import compiled_joint
from dubiety.model.priors import hierarchical
from dubiety.network.compiled import kernel
from dubiety.runtime.jit import FUSING, cached

_MEMORY = 100  # steps, for the masses
_AVERAGED = 0.3  # the time over which a draw is averaged, where a swing takes 2 pi
_PRIOR_EVERY = 8  # steps between updates of the prior's precisions
_CLIP = 5.0  # standard deviations of a preconditioned gradient
_TINY = 1e-20  # keeps an idle weight's curvature clear of denormals
# The rows of a chain's array. A draw is the running average, which is free of the batches' jitter.
POSITION, MOMENTUM, CURVATURE, PRECISION, AVERAGE, ROWS = range(6)


class Steps(NamedTuple):
    """What each step of a chain does."""

    size: np.ndarray
    # The power to which the prior is raised, and the temperature. Below 1, the data count for more.
    weakness: np.ndarray
    depth: np.ndarray  # by which the log of the noise may lie below its prior mode
    batch: np.ndarray
    offset: np.ndarray  # of its noise, in the pool


@numba.njit(**FUSING)
def _move(chain: Any, slope: Any, mode: Any, noise: Any, settings: Any) -> None:
    batches, size, friction, kick, weakness, forgetting = settings
    real = chain.dtype.type
    x, momentum, average = chain[POSITION], chain[MOMENTUM], chain[AVERAGE]
    curvature, precision = chain[CURVATURE], chain[PRECISION]
    most = real(_CLIP * math.sqrt(batches))
    for i in range(len(x)):
        curvature[i] += forgetting * (batches * slope[i] * slope[i] - curvature[i] + real(_TINY))
        scale = real(1) / np.sqrt(curvature[i] + precision[i])
        force = scale * (batches * slope[i] + weakness * precision[i] * (mode[i] - x[i]))
        momentum[i] += (
            size * min(max(force, -most), most) - friction * momentum[i] + kick * noise[i]
        )
        x[i] += size * scale * momentum[i]
    for i in range(len(x)):
        average[i] += size * real(1 / _AVERAGED) * (x[i] - average[i])


@cached(calls=[compiled_joint, hierarchical, kernel], error_model="numpy")
def advance(
    joint: Any,
    batches: Any,
    chain: Any,
    steps: Any,
    span: Any,
    taken: int,
    friction: float,
    learns_prior: bool,
    least_precisions: Any,
    pool: Any,
) -> None:
    """Take the `span` of `steps`, whose first follows so many `taken` ones."""
    real, state = chain.dtype.type, chain[:1]
    slope, mode = np.zeros_like(state), np.zeros_like(state[0])
    for t in range(span[0], span[1]):
        if learns_prior and t % _PRIOR_EVERY == 0:
            compiled_joint.prior_precision(joint, state, chain[PRECISION])
            for i in range(len(least_precisions)):
                chain[PRECISION, i] = max(chain[PRECISION, i], least_precisions[i])
        compiled_joint.likelihood_gradient(
            joint, batches, steps.batch[t], state, slope, chain[PRECISION], mode
        )
        kick = math.sqrt(friction * (2 - friction) * steps.weakness[t])
        settings = (
            real(len(batches.y)),
            real(steps.size[t]),
            real(friction),
            real(kick),
            real(steps.weakness[t]),
            real(1 / min(_MEMORY, taken + t + 1)),
        )
        _move(chain, slope[0], mode, pool[steps.offset[t] :], settings)
        for i in range(len(joint.group), len(mode)):
            state[0, i] = max(state[0, i], mode[i] - steps.depth[t])
