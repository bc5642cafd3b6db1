"""What the two estimators share: encoding, the network, fitting and saving."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from dubiety import fitting
from dubiety.data import Data, column_names
from dubiety.data.weights import as_censored, as_exposure, as_weights, with_weights
from dubiety.errors import InputError, require_count
from dubiety.estimators import selection, thorough, validation
from dubiety.estimators.design import Design, Style, Table
from dubiety.estimators.networks import dense_network, usual_hidden
from dubiety.estimators.recipe import Recipe
from dubiety.estimators.validation import NotFittedError, as_device, as_frame, as_targets
from dubiety.inference.posterior import Posterior, SavedPosterior
from dubiety.methods import Method
from dubiety.model import priors
from dubiety.model.distributions.log_scale import LogTarget
from dubiety.model.likelihoods import Likelihood, LikelihoodLike
from dubiety.model.likelihoods.own import OwnLikelihood
from dubiety.model.predictive import Predictive
from dubiety.model.priors import Prior
from dubiety.runtime import storage
from dubiety.runtime.files import PathLike
from dubiety.tables.encode import Encoder


@dataclass(frozen=True)
class Targets:
    """What an estimator remembers of its targets."""

    names: list[str] | None = None
    remarks: list[str] = field(default_factory=list)  # lines of the summary
    range: list[float] | None = None
    classes: list[Any] | None = None
    dtype: str | None = None  # of the classes
    # Set only in a model from format version 1, whose fit saw logs.
    logs: LogTarget | None = None


_FITTED = ("fitted_", "posterior_", "encoder_")
_OPTIONS = """
    Args:
        method: ``"auto"``, a method's name, or its options object from `dubiety.methods`.
        hidden: The width of each hidden layer; ``"auto"`` for three that grow with the rows; or
            ``"evidence"`` to choose among several sizes.
        effort: ``"quick"``, ``"default"`` or ``"thorough"``. With ``method="auto"``, the last
            also tries other inputs and layers on held-out rows.
        random_state: The seed; `None` for a fresh one at each fit.
        likelihood: ``"auto"``, or any name, object or function that `dubiety.fit` takes.
        prior: ``"auto"``, or an object from `dubiety.priors`. The inputs are standardised.
        activation: ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"silu"``. ``"auto"`` is the first,
            unless a thorough fit finds the last better.
        progress: Whether to draw a bar. By default, on a terminal or in a notebook, if it is slow.
        device: Where the network runs, such as ``"cuda"``. Results always come back to the CPU.

    Attributes:
        posterior_: The `Posterior` over the network, whose inputs are the encoded columns.
        encoder_: How the columns are read.
"""


class BayesianEstimator(BaseEstimator, ABC):
    """A Bayesian dense network on a table. Each subclass lists the options."""

    kinds: ClassVar[dict[str, type["BayesianEstimator"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.kinds.setdefault(cls.kind, cls) is cls:
            cls.__doc__ = f"{cls.__doc__}{_OPTIONS}"

    def __init__(
        self,
        method: str | Method = "auto",
        hidden: int | Sequence[int] | str = "auto",
        effort: str = "default",
        random_state: Any = 0,
        *,
        likelihood: LikelihoodLike = "auto",
        prior: str | Prior = "auto",
        activation: str = "auto",
        progress: bool | None = None,
        device: str = "cpu",
    ) -> None:
        self.method = method
        self.hidden = hidden
        self.effort = effort
        self.random_state = random_state
        self.likelihood = likelihood
        self.prior = prior
        self.activation = activation
        self.progress = progress
        self.device = device

    @abstractmethod
    def _targets(
        self, y: np.ndarray, given: Any, fields: dict[str, Tensor]
    ) -> tuple[Tensor, Targets]:
        """`y` as the fit takes it. It was `given` so, and its rows have these `fields`."""

    @abstractmethod
    def _likelihood(self, design: Design, method: Method | None, seed: int) -> Likelihood:
        """The likelihood for the `design`'s rows."""

    def _finished(
        self, posterior: Posterior, rows: Data, method: Method | None
    ) -> tuple[Posterior, list[str]]:
        """The posterior to keep, and what the summary should say of the target."""
        return posterior, []

    def _fit(self, X: Any, y: Any, checkpoint: PathLike | None, **given: Any) -> Self:
        """`given` has a `sample_weight`, and may have an `exposure` and `censored`."""
        frame, device = as_frame(X), as_device(self.device)
        method, prior = fitting.resolve_method(self.method), priors.resolve(self.prior)
        values, fields = as_targets(y, X), _row_fields(X, len(frame), **given)
        if "weight" in fields and not fields["weight"].all():
            kept = fields["weight"].nonzero()[:, 0]
            frame, values = frame.iloc[kept.numpy()], values[kept.numpy()]
            fields = {name: column[kept] for name, column in fields.items()}
        if len(frame) == 1:
            raise InputError("Only 1 sample was given; error bars need at least two rows.")
        numbers, targets = self._targets(values, y, fields)
        rows, seed = Data(numbers, numbers, None, **fields), self._seed()
        rows = (
            rows if rows.weight is None else with_weights(replace(rows, weight=None), rows.weight)
        )
        table = Table(*Encoder.with_values(frame), frame, rows)
        table = table.without_copies() if method is None or method.takes_weights else table
        plain = (
            self.hidden == "evidence" if isinstance(self.hidden, str) else not np.size(self.hidden)
        )
        design = Design.of(table, seed, Style(plain=plain))
        likelihood = self._likelihood(design, method, seed)
        recipe = Recipe(
            design, likelihood, prior, device, seed, self.progress, usual_hidden(len(table.rows))
        )
        recipe, notes = self._completed(recipe, table, method)
        posterior = recipe.fit(method=self.method, effort=self.effort, checkpoint=checkpoint)
        if copies := len(rows) - len(table.rows):
            notes["copies"] = f"{copies:,} rows repeat others, and count only as their weight"
        posterior.notes |= notes
        posterior, remarks = self._finished(posterior, recipe.design.encoded, method)
        targets = replace(targets, names=column_names(y), remarks=[*remarks, *targets.remarks])
        sizes = (frame.shape[1], recipe.widths, recipe.activation)
        fitted = Fitted(
            recipe.design.encoder, validation.names_of(X), *sizes, targets, "exposure" in fields
        )
        self._adopt(fitted, posterior)
        return self

    def _completed(
        self, recipe: Recipe, table: Table, method: Method | None
    ) -> tuple[Recipe, dict[str, str]]:
        """`recipe` with its layers, and the summary's lines on how they were chosen."""
        hidden, notes = self.hidden if isinstance(self.hidden, str) else None, {}
        given: dict[str, Any] = {} if self.activation == "auto" else {"activation": self.activation}
        if hidden not in ("auto", "evidence"):
            given["hidden"] = _widths(self.hidden)
        recipe = replace(recipe, **given)
        if hidden == "evidence":
            recipe, notes["hidden"] = selection.by_evidence(recipe, self.effort)
        elif hidden and method and (most := method.most_hidden_layers(len(table.rows))):
            recipe = replace(recipe, hidden=(sum(recipe.hidden) // most,) * most)
            notes["hidden"] = f"{most} layer(s), the most that {method.name} takes"
        elif (method, self.effort) == (None, "thorough") and thorough.suits(table.rows):
            recipe, notes["recipe"] = thorough.choose(recipe, table, given)
        return recipe, notes

    def predict_dist(self, X: Any, *, exposure: Any = None) -> Predictive:
        """The full predictive distribution, in float64 and the targets' own units.

        A model that was fitted with an `exposure` needs one: for each row, or for all of them.
        """
        inputs = self.encode(X)
        if exposure is not None and np.ndim(exposure):
            exposure = as_targets(exposure, X, "exposure")
        return self.predict_encoded(inputs, exposure)

    def predict_encoded(self, inputs: np.ndarray, exposure: Any = None) -> Predictive:
        """As `predict_dist`, for rows from `encode`."""
        fitted = self._fitted()
        if fitted.exposure and exposure is None:
            raise InputError("The model was fitted with an exposure, so it needs one to predict.")
        if exposure is not None and not fitted.exposure:
            raise InputError("The model was fitted without an exposure, so it cannot take one.")
        predictive = self.posterior_.predictive(inputs, torch.float64)
        if self.posterior_.predictor.network.device.type != "cpu":
            predictive = predictive.to("cpu")
        predictive.names = fitted.targets.names
        if exposure is None:
            return predictive
        each = exposure if np.ndim(exposure) else np.full(len(inputs), exposure)
        return predictive.exposed(as_exposure(each, len(inputs)))

    def sample_encoded(self, inputs: np.ndarray, n: int, seed: int = 0) -> Tensor:
        """Draws ``(n, N, K)`` of the mean or of the probabilities, at rows from `encode`.

        A mean is for one unit of any exposure.
        """
        return self.posterior_.sample_means(inputs, n, seed=seed).cpu()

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
        target = [f"target: {remark}" for remark in fitted.remarks]
        columns = [f"  {name}: {text}" for name, text in fitted.encoder.describe().items()]
        return "\n".join([self.posterior_.summary(), *target, "columns", *columns])

    def save(self, path: PathLike) -> None:
        """Write one file, which ``dubiety.load(path)`` reads."""
        storage.write(path, self._saved())

    def __getstate__(self) -> dict[str, Any]:
        """The saved form, which names no private module and holds no training row."""
        options = self.get_params(deep=False)
        stored = {name: value for name, value in options.items() if storage.is_storable(value)}
        state = {
            name: value for name, value in vars(self).items() if name not in (*stored, *_FITTED)
        }
        saved = replace(self._saved(), parameters={}) if hasattr(self, "fitted_") else None
        if saved and isinstance(saved.posterior.likelihood, OwnLikelihood):
            state["_own"] = self.posterior_.predictor.likelihood
        return state | {"_saved": storage.dumps((stored, saved))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        (stored, saved), own = storage.loads(*state.pop("_saved")), state.pop("_own", None)
        self.__dict__.update(state | stored)
        if saved:
            self._adopt(saved.fitted, saved.onto(self.device, own))

    def _saved(self) -> "SavedEstimator":
        fitted, parameters = self._fitted(), self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            parameters["random_state"] = None
        if not isinstance(self.likelihood, str) and not storage.is_storable(self.likelihood):
            del parameters["likelihood"]  # `load` is given it again
        del parameters["device"]  # the file may be opened where there is no such thing
        return SavedEstimator(self.kind, parameters, fitted, SavedPosterior.of(self.posterior_))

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

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, np.random.RandomState):
            return int(state.randint(2**31))
        if state is None or isinstance(state, np.random.Generator):
            return int(np.random.default_rng(state).integers(2**31))
        require_count("random_state", state, 0)
        return int(state)


def _row_fields(X: Any, rows: int, **given: Any) -> dict[str, Tensor]:
    """The checked `weight`, `exposure` and `censored` of `Data`, where they are given."""
    checks = {"sample_weight": as_weights, "exposure": as_exposure, "censored": as_censored}
    fields = {
        name.removeprefix("sample_"): checks[name](as_targets(values, X, name), rows)
        for name, values in given.items()
        if values is not None
    }
    if "censored" in fields:
        counted = (
            fields["censored"][fields["weight"] > 0] if "weight" in fields else fields["censored"]
        )
        if counted.all():
            raise InputError("Every row is censored, so nothing bounds the target from above.")
        if not counted.any():
            del fields["censored"]
    return fields


def _widths(hidden: Any) -> tuple[int, ...]:
    widths = hidden if np.ndim(hidden) else [hidden]
    for width in widths:
        require_count("Each width in hidden", width)
    return tuple(map(int, widths))


@dataclass(frozen=True)
class Fitted:
    """What an estimator learns, besides its posterior."""

    encoder: Encoder
    names: list[str] | None
    columns: int
    widths: list[int]
    activation: str
    targets: Targets
    exposure: bool

    @property
    def remarks(self) -> list[str]:
        return self.targets.remarks

    @property
    def range(self) -> list[float] | None:
        return self.targets.range


@dataclass(frozen=True)
class SavedEstimator:
    """An estimator, as a model file holds it."""

    kind: str
    parameters: dict[str, Any]
    fitted: Fitted
    posterior: SavedPosterior

    def restore(self, device: str = "cpu", likelihood: Any = None) -> BayesianEstimator:
        own = {} if likelihood is None else {"likelihood": likelihood}
        estimator = BayesianEstimator.kinds[self.kind](**self.parameters | own, device=device)
        estimator._adopt(self.fitted, self.onto(device, likelihood))
        return estimator

    def onto(self, device: str, likelihood: Any) -> Posterior:
        network = dense_network(self.fitted.widths, self.fitted.activation).to(as_device(device))
        return storage.moved(self.posterior, device).onto(network, likelihood)
