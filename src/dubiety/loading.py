"""What a model file turns back into."""

from typing import Any

from torch import nn

from dubiety.errors import InputError, InputTypeError
from dubiety.estimators import SavedEstimator
from dubiety.inference.posterior import SavedPosterior
from dubiety.runtime import storage
from dubiety.runtime.files import PathLike


def load(path: PathLike, model: nn.Module | None = None, *, device: str = "cpu") -> Any:
    """Read what `save` wrote. No code in the file is run.

    An estimator's file is complete, and its network will run on `device`. A posterior's holds every
    weight but not the architecture, so it needs `model`: any instance of the same network, which
    is left untouched, and whose device is used.
    """
    saved = storage.read(path)
    if isinstance(saved, SavedEstimator):
        if model is not None:
            raise InputTypeError(f"{path} holds an estimator, which needs no network: load(path).")
        return saved.restore(device)
    if not isinstance(saved, SavedPosterior):
        raise InputError(f"{path} holds neither a posterior nor an estimator.")
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"{path} holds a posterior, which needs its network: load(path, net).")
    first = next(model.parameters(), None)
    return storage.moved(saved, "cpu" if first is None else first.device).onto(model)
