"""What a model file turns back into.

A file without a checksum is tried on made-up rows, since an edit may show only in a prediction.
"""

from contextlib import suppress
from typing import Any

import pandas as pd
from torch import nn

from dubiety.errors import InputError, InputTypeError, NumericalError
from dubiety.estimators import BayesianEstimator, SavedEstimator
from dubiety.inference.posterior import Posterior, SavedPosterior
from dubiety.runtime import storage
from dubiety.runtime.files import PathLike


def load(
    path: PathLike, model: nn.Module | None = None, *, device: str = "cpu", likelihood: Any = None
) -> Any:
    """Read the estimator or posterior that `save` wrote. No code in the file is run.

    Args:
        path: The file.
        model: For a posterior, whose file does not hold the architecture: any instance of the same
            network, which is left untouched, and whose device is used. If the file was saved with
            ``frozen=False``, its frozen weights must be those of the fit.
        device: Where an estimator's network will run.
        likelihood: The likelihood of the fit, if it was your own.
    """
    saved, has_checksum = storage.opened(path)
    if isinstance(saved, SavedEstimator):
        if model is not None:
            raise InputTypeError(f"{path} holds an estimator, which needs no network: load(path).")
        return _estimator(path, saved, has_checksum, device, likelihood)
    if not isinstance(saved, SavedPosterior):
        raise InputError(f"{path} holds neither a posterior nor an estimator.")
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"{path} holds a posterior, which needs its network: load(path, net).")
    first = next(model.parameters(), None)
    saved = storage.moved(saved, "cpu" if first is None else first.device)
    if has_checksum:
        return saved.onto(model, likelihood)
    with storage.undamaged(path):
        posterior = saved.onto(model, likelihood)
        _try_posterior(posterior, saved.network.probe)
    return posterior


def load_estimator(path: PathLike, device: str = "cpu") -> BayesianEstimator:
    """As `load`, for the command, which has no network to give."""
    saved, has_checksum = storage.opened(path)
    if not isinstance(saved, SavedEstimator):
        raise InputError(f"{path} is not a model of a table, from `dubiety fit` or an estimator.")
    return _estimator(path, saved, has_checksum, device, None)


def _estimator(
    path: PathLike, saved: SavedEstimator, has_checksum: bool, device: str, likelihood: Any
) -> BayesianEstimator:
    if has_checksum:
        return saved.restore(device, likelihood)
    with storage.undamaged(path):
        estimator = saved.restore(device, likelihood)
        _try_estimator(estimator)
    return estimator


def _try_estimator(estimator: BayesianEstimator) -> None:
    blank = pd.DataFrame({column.name: [None, None] for column in estimator.encoder_.columns})
    inputs = estimator.encoder_.encode(blank)
    estimator.encoder_.unusual(blank)
    estimator.summary()
    _try_posterior(estimator.posterior_, inputs)
    with suppress(NumericalError):
        _try_prediction(estimator.predict_encoded(inputs))


def _try_posterior(posterior: Posterior, x: Any) -> None:
    posterior.summary()
    with suppress(NumericalError):  # made-up rows may lie far from the data
        _try_prediction(posterior.predict(x))


def _try_prediction(predictive: Any) -> None:
    result = predictive.probs if predictive.is_classification else predictive.std
    if result.shape[: len(predictive.shape)] != predictive.shape:
        raise ValueError("its predictions have the wrong shape")
