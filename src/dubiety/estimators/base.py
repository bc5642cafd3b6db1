"""What the two estimators share: encoding, the network, fitting and saving."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import nn

from dubiety import fitting
from dubiety.errors import InputError, require_count
from dubiety.estimators import selection, thorough, validation
from dubiety.estimators.validation import NotFittedError, as_device, as_frame, as_targets
from dubiety.inference.posterior import Posterior, SavedPosterior
from dubiety.methods import Method
from dubiety.model.likelihoods import Likelihood
from dubiety.model.predictive import Predictive
from dubiety.runtime import budget, randomness, storage
from dubiety.runtime.files import PathLike
from dubiety.tables.encode import Encoder

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU}


@dataclass(frozen=True)
class Task:
    """The targets as `fit` takes them, and what they ask of the network."""

    y: np.ndarray
    likelihood: Likelihood
    outputs: int
    state: dict[str, Any]  # what the estimator must remember of them; storable


class BayesianEstimator(BaseEstimator, ABC):
    """A Bayesian dense network on a table.

    Args:
        method: ``"auto"``, a method's name, or its options object from `dubiety.methods`.
        hidden: The width of each hidden layer; ``"auto"`` for those that suit the method; or
            ``"evidence"`` to choose among several sizes.
        effort: ``"quick"``, ``"default"`` or ``"thorough"``. With ``method="auto"``, the last
            also tries other inputs, activations and noise on held-out rows.
        random_state: The seed; `None` for a fresh one at each fit.
        activation: ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"silu"``. ``"auto"`` is the first,
            unless a thorough fit finds the last better.
        progress: Whether to draw a bar. By default, on a terminal or in a notebook, if it is slow.
        device: Where the network runs, such as ``"cuda"``. Results always come back to the CPU.

    Attributes:
        posterior_: The `Posterior` over the network, whose inputs are the encoded columns.
        encoder_: How the columns are read.
    """

    kinds: ClassVar[dict[str, type["BayesianEstimator"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.kinds.setdefault(cls.kind, cls)

    def __init__(
        self,
        method: str | Method = "auto",
        hidden: int | Sequence[int] | str = "auto",
        effort: str = "default",
        random_state: Any = 0,
        *,
        activation: str = "auto",
        progress: bool | None = None,
        device: str = "cpu",
    ) -> None:
        self.method = method
        self.hidden = hidden
        self.effort = effort
        self.random_state = random_state
        self.activation = activation
        self.progress = progress
        self.device = device

    @abstractmethod
    def _task(self, y: np.ndarray, method: Method | None) -> Task: ...

    def fit(self, X: Any, y: Any, *, checkpoint: PathLike | None = None) -> Self:
        """Fit to a pandas or Polars frame, or an array. If that fails, an earlier fit is kept.

        `checkpoint` is as for `dubiety.fit`.
        """
        frame, device = as_frame(X), as_device(self.device)
        targets = as_targets(y, X)
        if len(frame) == 1:
            raise InputError("Only 1 sample was given; error bars need at least two rows.")
        task = self._task(targets, fitting.resolve_method(self.method))
        encoder = Encoder.of(frame)
        x, seed = encoder.remember(frame), self._seed()
        activation = "relu" if self.activation == "auto" else self.activation
        hidden, notes = self._hidden(x, task, activation, seed)
        widths = [encoder.width, *hidden, task.outputs]
        options: dict[str, Any] = {"seed": seed, "progress": self.progress, "distributed": False}

        def build(widths: list[int], activation: str) -> nn.Module:
            return dense_network(widths, activation, seed).to(device)

        posterior: Posterior
        if (self.method, self.effort) == ("auto", "thorough") and thorough.suits(len(x), widths):
            search = thorough.Search(
                frame=frame,
                encoder=encoder,
                x=x,
                y=task.y,
                likelihood=task.likelihood,
                widths=widths,
                widen=isinstance(self.hidden, str) and self.hidden == "auto",
                activation=None if self.activation == "auto" else activation,
                build=build,
                options=options,
            )
            design, widths, posterior = search.run(checkpoint)
            encoder, activation = design.encoder, design.activation
        else:
            options |= {"method": self.method, "effort": self.effort, "checkpoint": checkpoint}
            network = build(widths, activation)
            posterior = fitting.fit(network, (x, task.y), task.likelihood, **options)
        posterior.notes |= notes
        names = validation.names_of(X)
        self._adopt(
            Fitted(encoder, names, frame.shape[1], widths, activation, task.state), posterior
        )
        return self

    def predict_dist(self, X: Any) -> Predictive:
        """The full predictive distribution, in float64 and the targets' own units."""
        return self.predict_encoded(self.encode(X))

    def predict_encoded(self, inputs: np.ndarray) -> Predictive:
        """As `predict_dist`, for rows from `encode`."""
        return self.posterior_.predictive(inputs, torch.float64).to("cpu")

    @abstractmethod
    def sample_encoded(self, inputs: np.ndarray, n: int, seed: int = 0) -> torch.Tensor:
        """Draws ``(n, N, K)`` of noise-free targets or of probabilities, at rows from `encode`."""

    def encode(self, X: Any) -> np.ndarray:
        """The rows of `X` as the network of `posterior_` takes them."""
        return self._fitted().encoder.encode(self.frame(X))

    def unusual(self, X: Any) -> np.ndarray:
        """For each row, how it is unlike the training rows; ``""`` for an ordinary one."""
        return self._fitted().encoder.unusual(self.frame(X))

    def frame(self, X: Any) -> pd.DataFrame:
        """`X` as a frame whose columns have the names that the fit used."""
        fitted = self._fitted()
        return validation.matched(X, fitted.names, fitted.columns, type(self).__name__)

    def summary(self) -> str:
        """What was fitted, and how each column was read."""
        fitted = self._fitted()
        target = [f"target: {remark}" for remark in fitted.target.get("remarks", [])]
        columns = [f"  {name}: {text}" for name, text in fitted.encoder.describe().items()]
        return "\n".join([self.posterior_.summary(), *target, "columns", *columns])

    def save(self, path: PathLike) -> None:
        """Write one file, which ``dubiety.load(path)`` reads."""
        fitted, parameters = self._fitted(), self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            parameters["random_state"] = None
        del parameters["device"]  # the file may be opened where there is no such thing
        saved = SavedEstimator(self.kind, parameters, fitted, SavedPosterior.of(self.posterior_))
        storage.write(path, saved)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        validation.declare_inputs(tags.input_tags)
        return tags

    def _adopt(self, fitted: "Fitted", posterior: Any) -> None:
        self.fitted_, self.posterior_, self.encoder_ = fitted, posterior, fitted.encoder
        self.n_features_in_ = fitted.columns
        if fitted.names is not None:
            self.feature_names_in_ = np.array(fitted.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _fitted(self) -> "Fitted":
        if not hasattr(self, "fitted_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first.")
        return self.fitted_

    def _hidden(
        self, x: np.ndarray, task: Task, activation: str, seed: int
    ) -> tuple[list[int], dict[str, str]]:
        """The hidden widths, and what the summary should say of them."""
        if isinstance(self.hidden, str) and self.hidden == "evidence":
            build = partial(dense_network, activation=activation, seed=seed)
            hidden, note = selection.by_evidence(
                build, (x, task.y), task.likelihood, task.outputs, seed, self.effort, self.progress
            )
            return hidden, {"hidden": note}
        if isinstance(self.hidden, str) and self.hidden == "auto":
            method = fitting.resolve_method(self.method)
            return [30, 30, 30][: method.most_hidden_layers if method else None], {}
        widths: Any = self.hidden if np.ndim(self.hidden) else [self.hidden]
        for width in widths:
            require_count("Each width in hidden", width)
        return [int(width) for width in widths], {}

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, np.random.RandomState):
            return int(state.randint(2**31))
        if state is None or isinstance(state, np.random.Generator):
            return int(np.random.default_rng(state).integers(2**31))
        require_count("random_state", state, 0)
        return int(state)


def dense_network(widths: Sequence[int], activation: str, seed: int = 0) -> nn.Sequential:
    """Linear layers between the given widths, initialised as torch would."""
    if activation not in _ACTIVATIONS:
        raise InputError(
            f"activation must be one of auto, {', '.join(_ACTIVATIONS)}, not {activation!r}."
        )
    weights = sum(a * b for a, b in pairwise(widths))
    budget.require(4 * weights, "The network", "Use narrower hidden layers.")
    layers: list[nn.Module] = []
    with randomness.global_seed(seed):
        for inputs, units in pairwise(widths):
            linear = nn.Linear(inputs, units, device="cpu", dtype=torch.float32)
            layers += [linear, _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


@dataclass(frozen=True)
class Fitted:
    """What an estimator learns, besides its posterior."""

    encoder: Encoder
    names: list[str] | None
    columns: int
    widths: list[int]
    activation: str
    target: dict[str, Any]


@dataclass(frozen=True)
class SavedEstimator:
    """An estimator, as a model file holds it."""

    kind: str
    parameters: dict[str, Any]
    fitted: Fitted
    posterior: SavedPosterior

    def restore(self, device: str = "cpu", likelihood: Any = None) -> BayesianEstimator:
        estimator = BayesianEstimator.kinds[self.kind](**self.parameters, device=device)
        network = dense_network(self.fitted.widths, self.fitted.activation).to(as_device(device))
        estimator._adopt(
            self.fitted, storage.moved(self.posterior, device).onto(network, likelihood)
        )
        return estimator
