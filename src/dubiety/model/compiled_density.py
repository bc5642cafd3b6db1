"""The log joint on all rows as one compiled function, which a sampler's own loop can call."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dubiety.model import compiled_joint
from dubiety.model.joint import Model
from dubiety.model.priors import hierarchical
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.network.compiled import kernel
from dubiety.runtime import budget
from dubiety.runtime.boxes import boxed
from dubiety.runtime.jit import cached, pointer

# A batch has the rows that the kernel takes of so many states, and so fits in a core's own cache.
_BATCH_STATES = 16
# Multiply-adds in a pass of all chains, below which handing them to threads costs too much.
_PARALLEL_WORK = 1_000_000
# A thread's vectors. The prior's gradient is ``precision * (mode - state)``.
_MODE, _PRECISION, _STATE, _PART, _VECTORS = range(5)


def quickest(model: Model, chains: int) -> "Model | CompiledJoint":
    """The log density for so many `chains`: compiled, if all its parts can be and that pays."""
    priors = (GroupDensity, NormalDensity)
    if type(model.prior) not in priors or not compiled_joint.has_compiled_likelihood(model):
        return model
    x, dense = cast(Tensor, model.data.sample.x), cast(Any, model.network.cost.compiled).kernel
    if x.nbytes > budget.CACHE_BYTES:  # the rows would be copied
        return model
    if len(dense.compressed(x.flatten(1).contiguous().numpy())[0]):  # skipping zeros gains more
        return model
    threads = min(torch.get_num_threads(), chains)
    return CompiledJoint(model, dense.rows_at_once(_BATCH_STATES), threads)


class CompiledJoint:
    """A model's log density, which Numba loops can evaluate too. It serves one caller at a time."""

    def __init__(self, model: Model, batch_size: int, threads: int) -> None:
        self.gradient, self.log_joint = model.gradient, model.log_joint
        batches = compiled_joint.Batches.of(model, batch_size, np.random.default_rng(0))
        joints = compiled_joint.joints(model, batches, threads)
        vectors, peak = _prior(model, joints[0].hyperprior)
        parts = [boxed((joint, batches, vectors.copy(), peak)) for joint in joints]
        function = pointer(_evaluate, parts[0], vectors[0])
        self._targets = [boxed((own, function)) for own in parts]
        self._form, self._rows = (vectors.shape[1:], vectors.dtype), len(model.data)
        self._workers = ThreadPoolExecutor(threads)

    def run_loop(self, loop: Any, states: np.ndarray, /, *others: Any) -> None:
        """As `sampling.kernels.density.CompiledDensity` describes."""
        # The kernel works on raw addresses, so nothing of another size or type may reach it.
        if (states.shape[1:], states.dtype) != self._form:
            raise ValueError(f"States {states.shape} of {states.dtype} do not suit this model.")
        threads = len(self._targets) if states.size * self._rows > _PARALLEL_WORK else 1

        def share(thread: int) -> None:
            loop(self._targets[thread], np.arange(thread, len(states), threads), states, *others)

        list((self._workers.map if threads > 1 else map)(share, range(threads)))


def _prior(model: Model, hyperprior: np.ndarray) -> tuple[np.ndarray, float]:
    """Vectors with the prior's mode and fixed precisions, and the log prior at that mode."""
    size, prior = model.network.size, model.prior
    vectors = np.zeros((_VECTORS, size + hyperprior.shape[1]), hyperprior.dtype)
    vectors[_MODE, size:] = hyperprior[0]
    if isinstance(prior, NormalDensity):
        vectors[_PRECISION, :size] = prior.precision.numpy()
    weights, h = torch.from_numpy(vectors[None, _MODE]).tensor_split([size], 1)
    return vectors, float(prior.log_prob(weights) + model.likelihood.log_prior(h))


@cached(
    calls=[compiled_joint, hierarchical, kernel],
    fastmath={"contract", "reassoc", "nsz"},
    error_model="numpy",
)
def _evaluate(parts: Any, state: Any) -> Any:
    """The log joint of one `state` in float64, and its gradient."""
    joint, batches, vectors, peak = parts.content
    mode, precision, fit = vectors[_MODE], vectors[_PRECISION], joint.work[2]
    stack, part = vectors[_STATE : _STATE + 1], vectors[_PART : _PART + 1]
    gradient, fit[0] = np.empty_like(state), 0
    for i in range(len(state)):
        stack[0, i], gradient[i] = state[i], 0
    for batch in range(len(batches.y)):
        compiled_joint.likelihood_gradient(joint, batches, batch, stack, part, precision, mode)
        for i in range(len(state)):
            gradient[i] += part[0, i]
    compiled_joint.prior_precision(joint, stack, precision)
    for i in range(len(state)):
        gradient[i] += precision[i] * (mode[i] - state[i])

    # Twice the log prior's fall from its peak: Student's t in the groups, and normal elsewhere.
    runs, rates, shapes = joint.groups
    spreads, fall = hierarchical.spreads(stack, runs, rates), 0.0
    for g in range(len(rates)):
        fall += shapes[g] * math.log(spreads[0, g] / rates[g])
    for i in range(len(joint.group), len(state)):
        fall += precision[i] * (state[i] - mode[i]) ** 2
    return fit[0] + peak - fall / 2, gradient
