"""What a model file turns back into."""

from contextlib import nullcontext, suppress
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
    if not isinstance(saved, SavedEstimator | SavedPosterior):
        raise InputError(f"{path} holds neither a posterior nor an estimator.")
    # Without a checksum, an edited file shows only when it is restored, or when it predicts.
    with nullcontext() if has_checksum else storage.undamaged(path):
        if isinstance(saved, SavedEstimator):
            if model is not None:
                raise InputTypeError(
                    f"{path} holds an estimator, which needs no network: load(path)."
                )
            estimator = saved.restore(device, likelihood)
            if not has_checksum:
                _try_estimator(estimator)
            return estimator
        if not isinstance(model, nn.Module):
            raise InputTypeError(
                f"{path} holds a posterior, which needs its network: load(path, net)."
            )
        first = next(model.parameters(), None)
        saved = storage.moved(saved, "cpu" if first is None else first.device)
        posterior = saved.onto(model, likelihood)
        if not has_checksum:
            _try_posterior(posterior, saved.network.probe)
        return posterior


def load_estimator(path: PathLike, device: str = "cpu") -> BayesianEstimator:
    """As `load`, for the command, which has no network to give."""
    if not isinstance(storage.read(path), SavedEstimator):
        raise InputError(f"{path} is not a model of a table, from `dubiety fit` or an estimator.")
    return load(path, device=device)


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
