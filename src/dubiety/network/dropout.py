"""A network with its own dropout switched on, whether as modules or as functions."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dubiety import data
from dubiety.data import Inputs
from dubiety.network.jacobians.layers import entered
from dubiety.network.network import Network
from dubiety.network.reference import Reference
from dubiety.runtime import budget, randomness

_KINDS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_SIGNATURES = {f: inspect.signature(f) for f in (getattr(functional, k) for k in _KINDS.split())}
_PROBES = 4
# From a dropout function, its input and its rate to one mask for all rows.
Mask = Callable[[Any, Tensor, float], Tensor]


def _fresh(function: Any, x: Tensor, rate: float) -> Tensor:
    return torch.as_tensor(function(torch.ones_like(x[:1]), rate, True))


class _Forced(TorchFunctionMode):
    """Drops whatever the `training` flag says; if `shared`, by one mask for all rows."""

    def __init__(self, shared: bool, mask: Mask) -> None:
        super().__init__()
        self._shared, self._mask = shared, mask

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and self._shared:
            return _attention(self._mask, *args, **kwargs or {})
        if func is functional.multi_head_attention_forward and self._shared:
            with self:
                return entered(func, args, kwargs or {})
        if func not in _SIGNATURES:
            return func(*args, **kwargs or {})
        call = _SIGNATURES[func].bind(*args, **kwargs or {})
        call.apply_defaults()
        x, rate = call.args[:2]
        return x * self._mask(func, x, rate) if self._shared else func(x, rate, True)


def _attention(
    mask: Mask,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Scaled dot-product attention, whose dropout has one mask for all rows."""
    if not dropout_p:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, **options
        )
    if options.get("enable_gqa"):
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_bool else scores + attn_mask
    kept = mask(functional.dropout, scores, dropout_p)
    return (scores.softmax(-1).nan_to_num(0) * kept) @ value


class _Dropping(Reference):
    """Another view of a reference's module, in which dropout is on."""

    def __init__(self, reference: Reference, shared: bool, mask: Mask = _fresh) -> None:
        vars(self).update(vars(reference))
        self._shared, self._mask = shared, mask
        # A layer with buffers, such as BatchNorm or a spectral norm, would train them.
        self._stateless = [m for m in self.module.modules() if not list(m.buffers(recurse=False))]

    @property
    def running(self) -> list[Any]:
        device = next(iter(self.parameters.values())).device
        return [*super().running, randomness.shared(device)]

    @contextmanager
    def dropout_mode(self) -> Iterator[None]:
        with self.lock, _Forced(self._shared, self._mask):
            before = [layer.training for layer in self._stateless]
            for layer in self._stateless:
                layer.training = True  # attention and recurrent layers drop out of sight
            try:
                yield
            finally:
                for layer, training in zip(self._stateless, before, strict=True):
                    layer.training = training


def dropping(network: Network, *, shared: bool = False) -> Network:
    """`network` with dropout on. Its masks come from the global generator, so borrow that."""
    view = network.plain()
    view.reference = _Dropping(network.reference, shared)
    return view


def has_dropout(network: Network) -> bool:
    """Whether anything is dropped."""
    with randomness.global_seed(0, network.device):
        before = randomness.shared(network.device).get_state()
        dropping(network).forward(network.weights[None], network.example)
        return not torch.equal(before, randomness.shared(network.device).get_state())


def can_share_masks(network: Network, weights: Tensor) -> bool:
    """Whether shared masks give what going row by row gives, at `weights` ``(D,)``."""
    seeds = list(range(_PROBES))
    together, apart = (
        functions(network, weights, network.example, seeds, s) for s in (True, False)
    )
    return bool(
        (together - apart).norm() <= max(1e-3, network.rounding) * (apart - apart.mean(0)).norm()
    )


def functions(
    network: Network, weights: Tensor, x: Inputs, seeds: list[int], shared: bool
) -> Tensor:
    """Outputs ``(S, N, O)``, where each seed gives every row the same masks."""
    view, outputs = dropping(network, shared=shared), []
    size = view.rows_forward if shared else 1
    blocks = [data.take(x, rows) for rows in budget.spans(data.count(x), size)]
    for seed in seeds:
        parts = []
        for block in blocks:
            with randomness.global_seed(seed, network.device):
                parts.append(view.forward(weights[None], block))
        outputs.append(torch.cat(parts, 1))
    return torch.cat(outputs)


def masks(network: Network, weights: Tensor, seeds: list[int]) -> dict[str, Tensor]:
    """The shared masks of `functions`: a stack over the `seeds` for each call, in their order."""
    stacks: list[list[Tensor]] = []

    def noted(function: Any, x: Tensor, rate: float) -> Tensor:
        stacks[-1].append(_fresh(function, x, rate))
        return stacks[-1][-1]

    view = network.plain()
    view.reference = _Dropping(network.reference, True, noted)
    for seed in seeds:
        stacks.append([])
        with randomness.global_seed(seed, network.device):
            view.forward(weights[None], network.example)
    if len({len(calls) for calls in stacks}) > 1:
        return {}
    return {str(i): torch.stack(calls) for i, calls in enumerate(zip(*stacks, strict=True))}


def masked(reference: Reference, x: Inputs, draw: dict[str, Tensor]) -> Tensor:
    """The module's output under one `draw` from `masks`."""
    left = iter(draw.values())
    return _Dropping(reference, True, lambda *_: next(left)).call(x)
