"""Fits the candidates and scores them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone, is_classifier
from torch import nn

from dubiety import fitting
from dubiety.analysis import splits
from dubiety.analysis.averages import Averages
from dubiety.analysis.comparison_table import Comparison, Entry
from dubiety.analysis.cross_validation import classes_of, over_classes
from dubiety.analysis.loo import leave_one_out
from dubiety.analysis.observed import Observed
from dubiety.analysis.scoring import Scored
from dubiety.data import Data, as_data, each
from dubiety.errors import DubietyError, InputError, InputTypeError
from dubiety.estimators import BayesianEstimator
from dubiety.inference.posterior import Posterior
from dubiety.methods import Method
from dubiety.model.likelihoods import Likelihood, LikelihoodLike
from dubiety.model.likelihoods import resolve as resolve_likelihood
from dubiety.model.priors import Prior

_KINDS = {"model": nn.Module, "method": str | Method, "prior": Prior, "likelihood": Likelihood}
_SETTINGS = {*_KINDS, "parameters", "pretrained", "effort", "progress"}
# Leave-one-out is averaged over at most this many training rows.
_LOO_ROWS = 2000


@dataclass(frozen=True)
class _Trial:
    """A fitted candidate, beside the `unseen` rows, and some `seen` ones if they count alike."""

    posterior: Posterior
    seconds: float
    unseen: Scored
    seen: Scored | None
    basis: str


def compare(
    candidates: Mapping[str, Any] | Sequence[Any],
    data: Any,
    likelihood: LikelihoodLike | None = None,
    *,
    held_out: Any = 0.2,
    seed: int = 0,
    **shared: Any,
) -> Comparison:
    """Fit each candidate to the same rows, and tabulate evidence, predictive scores and time.

    Args:
        candidates: By name, or in a list: networks, priors, likelihoods, methods or their names,
            or dictionaries of arguments for `fit`. Or else estimators, which are copied.
        data: As for `fit`. For estimators, ``(X, y)``.
        likelihood: As for `fit`. Estimators have their own.
        held_out: The share of `data` to keep for scoring, or separate data.
        seed: For the split and for each fit.
        **shared: What the candidates have in common: ``model``, ``method`` (here ``"laplace"``
            by default), ``prior``, ``parameters``, ``pretrained``, ``effort`` or ``progress``.

    >>> x = torch.linspace(-3, 3, 100)[:, None]
    >>> bent = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    >>> networks = {"straight": torch.nn.Linear(1, 1), "bent": bent}
    >>> data = (x, x.sin() + (90 * x).sin() / 10)
    >>> dubiety.compare(networks, data, "gaussian", effort="quick").table["log_evidence"].idxmax()
    'bent'
    """
    named = _named(candidates)
    if isinstance(held_out, int | float) and not 0 < held_out < 1:
        raise InputError(f"held_out must be a share between 0 and 1, or data; got {held_out}.")
    if likelihood is not None:
        shared["likelihood"] = likelihood
    tables = any(isinstance(candidate, BayesianEstimator) for candidate in named.values())
    runs = list((_estimators if tables else _networks)(named, data, held_out, seed, shared))
    trials = {}
    for name, run in zip(named, runs, strict=True):
        try:
            trials[name] = run()
        except DubietyError as error:
            raise type(error)(f"Candidate {name!r}: {error}") from error
    return _tabulate(trials)


def _tabulate(trials: dict[str, _Trial]) -> Comparison:
    scored = [trial.unseen for trial in trials.values()]
    _require_one_kind([each.predictive.is_classification for each in scored])
    # A density and a probability have different units, so their logarithms cannot be ranked.
    alike = len({each.has_masses for each in scored}) == 1
    entries = {}
    for name, trial in trials.items():
        unseen, seen, basis = trial.unseen, trial.seen, trial.basis
        if not alike and unseen.has_masses:
            basis += ", of probabilities"
        loo = leave_one_out(seen.predictive, seen.y) if seen else None
        rows = torch.from_numpy(unseen.log_likelihood if alike else -unseen.loss)
        entries[name] = Entry(trial.posterior, trial.seconds, rows, unseen.summary(), loo, basis)
    return Comparison(
        entries, "log_likelihood" if alike else scored[0].loss_name, scored[0].averages
    )


def _require_one_kind(has_classes: list[bool]) -> None:
    if len(set(has_classes)) > 1:
        raise InputError("Classes and numbers cannot be compared; use candidates of one kind.")


def _estimators(
    models: dict[str, Any], data: Any, held_out: Any, seed: int, shared: dict[str, Any]
) -> Iterator[Callable[[], _Trial]]:
    if shared or not all(isinstance(model, BayesianEstimator) for model in models.values()):
        raise InputError("Estimators are compared only with each other, on their own settings.")
    _require_one_kind(kinds := [is_classifier(model) for model in models.values()])
    train = _observed(data)
    if isinstance(held_out, int | float):
        (fold,) = splits.split(train, kinds[0], 1, seed, held_out)
        train, test = train[fold.train], train[fold.test]
    else:
        test = _observed(held_out)
    _require_rows(len(train), len(test))
    classes = classes_of(train.y, test.y) if kinds[0] else None
    averages = Averages(test.weights, splits.clusters(test))

    def run(model: BayesianEstimator) -> _Trial:
        fitted, seconds = _timed(partial(train.fit, clone(model)))
        predictive = over_classes(test.predict(fitted), classes, len(train))
        some = train[np.arange(0, len(train), len(train) // _LOO_ROWS + 1)]
        plain = train.weight is None and train.censored is None
        seen = Scored(some.predict(fitted), some.y) if plain else None
        unseen = Scored(predictive, test.y, averages, test.censored)
        return _Trial(
            fitted.posterior_, seconds, unseen, seen, _basis(fitted.posterior_, model.method)
        )

    return (partial(run, model) for model in models.values())


def _networks(
    candidates: dict[str, Any], data: Any, held_out: Any, seed: int, shared: dict[str, Any]
) -> Iterator[Callable[[], _Trial]]:
    common = {"method": "laplace", "parameters": "all"} | shared
    rivals = {name: _settings(name, candidate, common) for name, candidate in candidates.items()}
    # What a user's own function gives is not known until it has been fitted.
    known = [each["likelihood"] for each in rivals.values() if each["likelihood"].pure]
    _require_one_kind([likelihood.has_classes for likelihood in known])
    train = as_data(data, seed)
    if isinstance(held_out, int | float):
        fold = splits.held_out(len(train), held_out, seed)
        train, test = (train[torch.from_numpy(rows)] for rows in (fold.train, fold.test))
    else:
        test = _aligned(as_data(held_out, seed), train.columns)
    _require_rows(len(train), len(test))

    def run(settings: dict[str, Any]) -> _Trial:
        fit = partial(fitting.fit, data=train, seed=seed, distributed=False, **settings)
        posterior, seconds = _timed(fit)
        basis = _basis(posterior, settings["method"])
        if settings["parameters"] != "all":
            # Point estimates pay no Occam factor, so they must be the same ones.
            owner = next(n for n, other in rivals.items() if other["model"] is settings["model"])
            basis += f" on {settings['parameters']} of the network of {owner}"
        if settings.get("pretrained"):
            basis += ", pretrained"
        unseen, seen = (_scored(posterior, rows) for rows in (test, train.spread(_LOO_ROWS)))
        return _Trial(posterior, seconds, unseen, seen, basis)

    return (partial(run, settings) for settings in rivals.values())


def _named(candidates: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    if isinstance(candidates, str) or not isinstance(candidates, Mapping | Sequence):
        raise InputTypeError("candidates must be a list, or a dictionary from names to candidates.")
    if not candidates:
        raise InputError("There are no candidates to compare.")
    if isinstance(candidates, Mapping):
        pairs = [(str(name), candidate) for name, candidate in candidates.items()]
    else:
        pairs = [(_label(candidate), candidate) for candidate in candidates]
    names = [name for name, _ in pairs]
    return {f"{n} #{i}" if names.count(n) > 1 else n: c for i, (n, c) in enumerate(pairs, 1)}


def _label(candidate: Any) -> str:
    if isinstance(candidate, Method | Likelihood):
        return candidate.name
    return str(candidate) if isinstance(candidate, str | Prior) else type(candidate).__name__


def _settings(name: str, candidate: Any, common: dict[str, Any]) -> dict[str, Any]:
    """The arguments of one candidate's fit, checked before any work is done."""
    if not isinstance(candidate, Mapping):
        candidate = {key: candidate for key, kind in _KINDS.items() if isinstance(candidate, kind)}
        if not candidate:
            raise InputTypeError(
                f"Candidate {name!r} must be a network, a prior, a likelihood, a method or a "
                "dictionary of arguments for fit."
            )
    settings = common | dict(candidate)
    if unknown := sorted(settings.keys() - _SETTINGS):
        raise InputError(f"{unknown[0]!r} is not one of {', '.join(sorted(_SETTINGS))}.")
    if "model" not in settings:
        raise InputError(f"Candidate {name!r} has no network; pass model= for them all.")
    if "likelihood" not in settings:
        raise InputError(f"Candidate {name!r} has no likelihood; pass one for them all.")
    fitting.resolve_method(settings["method"])
    return settings | {"likelihood": resolve_likelihood(settings["likelihood"])}


def _observed(data: Any) -> Observed:
    if isinstance(data, Observed):
        return data
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputTypeError("Estimators are compared on data given as (X, y).")
    return Observed.of(*data)


def _require_rows(train: int, test: int) -> None:
    if min(train, test) < 2:
        raise InputError(
            f"That leaves {train} rows to fit and {test} to score; each needs at least 2."
        )


def _aligned(test: Data, columns: list[str] | None) -> Data:
    """`test` with these `columns`, in order, if both are named."""
    if not (columns and test.columns):
        return test
    if absent := [repr(name) for name in columns if name not in test.columns]:
        raise InputError(f"held_out lacks columns that the data has: {', '.join(absent)}.")
    places = [test.columns.index(name) for name in columns]
    return Data(each(lambda x: x[:, places], test.x), test.y)


def _timed(fit: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return fit(), time.perf_counter() - start


def _scored(posterior: Posterior, rows: Data) -> Scored:
    """With the targets as the likelihood reads them, which turns one-hot rows into classes."""
    predictor = posterior.predictor
    y = predictor.likelihood.targets(rows.y, predictor.network.output_shape)
    return Scored(posterior.predictive(rows.x, torch.float64), y)


def _basis(posterior: Posterior, method: str | Method) -> str:
    """How an evidence was obtained. Two approximations differ by more than most models do."""
    chosen, results = fitting.resolve_method(method), posterior.results
    options = chosen.options() if chosen else {}
    form = results.get("structure") or options.get("covariance")
    if "inducing" in options and "elbo" in results:
        form = "sparse"
    return " ".join(filter(None, [form, posterior.results["method"]]))
