"""How a module holds its weights: frozen beside an adapter, quantised, or not in memory."""

from torch import Tensor, nn

from dubiety.errors import InputError

# The largest share of a network's weights that counts as an adapter.
_ADAPTER_SHARE = 0.25


def trains_only_adapter(module: nn.Module) -> bool:
    """Whether most weights are frozen, and a few train: LoRA's, say, with or without a head."""
    total = sum(tensor.numel() for tensor in module.parameters())
    free = sum(tensor.numel() for tensor in module.parameters() if tensor.requires_grad)
    return 0 < free < total and (_is_peft(module) or free <= _ADAPTER_SHARE * total)


def require_readable(module: nn.Module) -> None:
    """Refuse weights that are not ordinary tensors in memory."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise InputError("The network has lazy layers; call it once before fitting.")
        if tensor.is_meta:
            raise InputError(
                f"{name} is on the meta device, so the network's weights are offloaded or were "
                "never loaded. Load them all onto one device, without device_map='auto'."
            )
        is_plain = type(tensor) in (Tensor, nn.Parameter)
        if not is_plain and (
            not tensor.is_floating_point() or hasattr(tensor, "__tensor_flatten__")
        ):
            raise InputError(
                f"{name} is quantised or sharded ({type(tensor).__name__}). Load the network's "
                "weights whole, in float32 or bfloat16."
            )
    if getattr(module, "is_quantized", False) is True or (
        has_quantised_layers(module) and not list(module.parameters())
    ):
        raise InputError("The network is quantised. Load its weights in float32 or bfloat16.")


def has_quantised_layers(module: nn.Module) -> bool:
    """Whether it has torch's own, which run but pass no gradient."""
    homes = (type(layer).__module__ for layer in module.modules())
    return any(home.startswith("torch.ao.nn.") and ".quantized." in home for home in homes)


def require_trainable(module: nn.Module) -> None:
    if any(tensor.requires_grad for tensor in module.parameters()):
        return
    if _is_peft(module):
        raise InputError(
            "The PEFT adapter was loaded frozen, so no parameter can be random. Load it with "
            "PeftModel.from_pretrained(base, path, is_trainable=True)."
        )
    raise InputError("Every parameter of the network is frozen (requires_grad=False).")


def _is_peft(module: nn.Module) -> bool:
    return any(hasattr(layer, "peft_config") for layer in module.modules())
