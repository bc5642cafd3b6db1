"""What is known of Hugging Face's language models, which shift their own labels."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from dubiety.data import Inputs
from dubiety.errors import InputError

if TYPE_CHECKING:
    from dubiety.network.network import Network

_PADDING = -100  # the label that Hugging Face's losses ignore
_SHIFTED = "model.prepare_decoder_input_ids_from_labels(labels)"


def require_decoder_inputs(module: nn.Module, x: Inputs) -> None:
    """Refuse to run an encoder-decoder without them: it would fail, or decode its own input."""
    named = isinstance(x, dict) and any(key.startswith("decoder_input") for key in x)
    if _is_encoder_decoder(module) and not (named or (isinstance(x, tuple) and len(x) > 2)):
        raise InputError(
            "X needs decoder_input_ids, since an encoder-decoder network is not shown the labels "
            f"that it would make them from. Use {_SHIFTED}."
        )


def require_shifted(network: "Network", x: Inputs, y: Tensor) -> None:
    """Refuse labels `y` that repeat the tokens in `x` which they should follow."""
    module = network.reference.module
    key = "decoder_input_ids" if _is_encoder_decoder(module) else "input_ids"
    ids = x.get(key) if isinstance(x, dict) else x
    if not (_generates(module) and isinstance(ids, Tensor) and ids.shape == y.shape):
        return
    if ((ids.to(y.device) == y) | (y == _PADDING)).all():
        move = f"Move them one place to the left, and end each row with {_PADDING}"
        raise InputError(
            f"The labels repeat {key}, but each must be the token that its position predicts. "
            f"{move if key == 'input_ids' else f'Use {_SHIFTED}'}."
        )


def _generates(module: nn.Module) -> bool:
    # PEFT's wrappers have `generate` even round a classifier.
    has_both = hasattr(module, "config") and hasattr(module, "generate")
    return has_both and bool(getattr(module, "can_generate", lambda: True)())


def _is_encoder_decoder(module: nn.Module) -> bool:
    return _generates(module) and bool(getattr(module.config, "is_encoder_decoder", False))
