"""Trying a module on a few rows: what it accepts, and whether a shortcut computes the same."""

import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network.language_models import require_decoder_inputs
from dubiety.network.paths import Pullback
from dubiety.network.reference import Reference, private_copy, tensors_of
from dubiety.network.weights import has_quantised_layers
from dubiety.runtime import budget, randomness

Vjp = Callable[[Tensor, Inputs], tuple[Tensor, Pullback]]

# A GPU's convolutions and recurrent layers round float32 to ten bits.
GPU_ROUNDING = 2**-7
# Python's warning filters are global.
_FILTERS = threading.RLock()


def dtype_of(module: nn.Module) -> torch.dtype:
    first = next((p for p in module.parameters() if p.is_floating_point()), None)
    if first is None:
        raise InputError("The network has no parameters.")
    return first.dtype


def rounding(module: nn.Module, device: torch.device) -> float:
    """The relative error by which two ways of computing the module's output may differ."""
    eps = max(torch.finfo(p.dtype).eps for p in module.parameters() if p.is_floating_point())
    return max(8 * eps, GPU_ROUNDING) if device.type == "cuda" and eps > 1e-10 else 8 * eps


def first_call(module: nn.Module, x: Inputs) -> tuple[Reference, Inputs, Tensor]:
    """A private copy, the example `x` in types that it accepts, and its output.

    A small half-precision module is widened to float32 if it allows that: rounding each draw's
    weights to three digits would add noise of its own, and stall a sampler.
    """
    private = private_copy(module)
    require_decoder_inputs(private, x)
    tensors = tensors_of(private).values()
    halves = [t for t in tensors if t.is_floating_point() and t.itemsize < 4]
    if halves and 2 * sum(t.nbytes for t in tensors) <= budget.CACHE_BYTES:
        for tensor in halves:
            tensor.data = tensor.data.float()
        try:
            return _called(Reference(private), x)
        except InputError:
            private = private_copy(module)
    return _called(Reference(private), x)


def _called(reference: Reference, x: Inputs) -> tuple[Reference, Inputs, Tensor]:
    dtype, device = dtype_of(reference.module), next(reference.module.parameters()).device
    x = data.each(lambda t: t.to(device, dtype if t.is_floating_point() else None), x)
    try:
        output = output_of(reference, x)
    except InputError:
        if all(part.is_floating_point() for part in data.parts(x)):
            raise
        measured = data.each(lambda part: part.to(dtype), x)  # measurements, then, not indices
        try:
            x, output = measured, output_of(reference, measured)
        except InputError:
            output = output_of(reference, x)  # the first refusal is the one that names the cause
    margin = rounding(reference.module, device)
    if not agree(output, output_of(reference, x, seed=1), margin):
        reference.suppress_dropout = True
        if not agree(output := output_of(reference, x), output_of(reference, x, seed=1), margin):
            raise InputError(
                "The network's output is random even in evaluation mode without dropout."
            )
    last = data.take(x, slice(-2, None))
    if len(output) > 2 and not agree(output[-2:], output_of(reference, last), margin):
        cause = "A recurrent or attention layer may need batch_first=True"
        if has_quantised_layers(reference.module):
            cause = "Its quantised layers round by batch; use it as it was before quantising"
        raise InputError(f"The network's output for a row depends on the other rows. {cause}.")
    return reference, data.each(torch.clone, x), output


def output_of(reference: Reference, x: Inputs, seed: int = 0) -> Tensor:
    """The output at the weights that the module holds, checked to have a row for each of `x`."""
    with torch.no_grad(), randomness.global_seed(seed, data.parts(x)[0].device), reference.lock:
        output = reference.call(x)
    if data.count(x) > 1 and (output.ndim == 0 or len(output) != data.count(x)):
        raise InputError(
            f"The network turns {data.count(x)} rows into shape {tuple(output.shape)}; "
            "its output must have a row for each row of X."
        )
    return output if output.shape[:1] == (data.count(x),) else output[None]  # it was squeezed


def agree(first: Tensor, second: Tensor, rounding: float) -> bool:
    """Whether two outputs are the same but for `rounding`."""
    margin = max(1e-3, rounding) * float(first.nan_to_num().abs().max())
    return first.shape == second.shape and first.allclose(second, 0, margin, equal_nan=True)


def matches(path: Vjp, reference: Vjp, weights: Tensor, x: Inputs, tolerance: float) -> bool:
    """Whether `path` runs, with no warning of slowness, and gives the values and gradients."""
    with torch.inference_mode(False), torch.no_grad():
        weights, x = weights.clone(), data.each(torch.clone, x)
        expected, pull_expected = reference(weights, x)
        gradient = randomness.normal(expected, randomness.seeded(0, expected.device))
        wanted = (expected, pull_expected(gradient))
        try:
            with _FILTERS, warnings.catch_warnings(record=True) as heard:
                warnings.filterwarnings("always", ".*performance drop")
                found, pull = path(weights, x)
                if found.shape != expected.shape:
                    return False
                pairs = zip((found, pull(gradient)), wanted, strict=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the user's code may fail in any way where it is not run as usual
            return False
    slow = any("performance drop" in str(warning.message) for warning in heard)
    return not slow and all((a - b).norm() <= tolerance * b.norm() for a, b in pairs)
