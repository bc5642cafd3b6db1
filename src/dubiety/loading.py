"""What a model file turns back into."""

from typing import Any

from torch import nn

from dubiety import storage
from dubiety.errors import InputError, InputTypeError
from dubiety.estimators import SavedEstimator
from dubiety.files import PathLike
from dubiety.posteriors.base import SavedPosterior


def load(path: PathLike, model: nn.Module | None = None) -> Any:
    """Read what `save` wrote. No code in the file is run.

    An estimator's file is complete. A posterior's holds every weight but not the architecture,
    so it needs `model`: any instance of the same network, which is left untouched.
    """
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    saved = storage.read(path, "cpu" if first is None else first.device)
    if isinstance(saved, SavedEstimator):
        if model is not None:
            raise InputTypeError(f"{path} holds an estimator, which needs no network: load(path).")
        return saved.restore()
    if not isinstance(saved, SavedPosterior):
        raise InputError(f"{path} holds neither a posterior nor an estimator.")
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"{path} holds a posterior, which needs its network: load(path, net).")
    return saved.onto(model)
