"""Fits the candidates and scores them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dubiety import fitting
from dubiety.analysis import metrics
from dubiety.analysis.comparison_table import Comparison, Entry
from dubiety.analysis.loo import leave_one_out
from dubiety.data import Data, as_data, each
from dubiety.errors import DubietyError, InputError, InputTypeError
from dubiety.inference.posterior import Posterior
from dubiety.methods import NNGP, Method
from dubiety.model.likelihoods import Continuous, Likelihood
from dubiety.model.likelihoods import resolve as resolve_likelihood
from dubiety.model.priors import Prior
from dubiety.runtime import randomness

_KINDS = {"model": nn.Module, "method": str | Method, "prior": Prior, "likelihood": Likelihood}
_SETTINGS = {*_KINDS, "parameters", "pretrained", "effort", "progress"}
# Leave-one-out is averaged over at most this many training rows.
_LOO_ROWS = 2000


def compare(
    candidates: Mapping[str, Any] | Sequence[Any],
    data: Any,
    likelihood: str | Likelihood,
    *,
    held_out: Any = 0.2,
    seed: int = 0,
    **shared: Any,
) -> Comparison:
    """Fit each candidate to the same rows, and tabulate evidence, predictive scores and time.

    Args:
        candidates: By name, or in a list: networks, priors, likelihoods, methods or their names,
            or dictionaries of arguments for `fit`.
        data: As for `fit`.
        likelihood: As for `fit`.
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
    common = {"likelihood": likelihood, "method": "laplace", "parameters": "all"} | shared
    settings = {name: _settings(name, c, common) for name, c in _named(candidates).items()}
    if len({isinstance(s["likelihood"], Continuous) for s in settings.values()}) > 1:
        raise InputError(
            "Densities and probabilities cannot be compared; use likelihoods of one kind."
        )
    train, test = _split(as_data(data, seed), held_out, seed)
    entries = {}
    for name, arguments in settings.items():
        try:
            entries[name] = _enter(arguments, train, test, seed, settings)
        except DubietyError as error:
            raise type(error)(f"Candidate {name!r}: {error}") from error
    return Comparison(entries)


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
    fitting.resolve_method(settings["method"])
    return settings | {"likelihood": resolve_likelihood(settings["likelihood"])}


def _split(data: Data, held_out: Any, seed: int) -> tuple[Data, Data]:
    if not isinstance(held_out, int | float):
        train, test = data, _aligned(as_data(held_out, seed), data.columns)
    elif not 0 < held_out < 1:
        raise InputError(f"held_out must be a share between 0 and 1, or data; got {held_out}.")
    else:
        order = torch.randperm(len(data), generator=randomness.seeded(seed), device="cpu")
        test, train = (data[rows] for rows in order.tensor_split([round(held_out * len(data))]))
    if min(len(train), len(test)) < 2:
        raise InputError(
            f"That leaves {len(train)} rows to fit and {len(test)} to score; each needs at least 2."
        )
    return replace(train, columns=data.columns), test


def _aligned(test: Data, columns: list[str] | None) -> Data:
    """`test` with these `columns`, in order, if both are named."""
    if not (columns and test.columns):
        return test
    if absent := [repr(name) for name in columns if name not in test.columns]:
        raise InputError(f"held_out lacks columns that the data has: {', '.join(absent)}.")
    places = [test.columns.index(name) for name in columns]
    return Data(each(lambda x: x[:, places], test.x), test.y)


def _enter(
    settings: dict[str, Any], train: Data, test: Data, seed: int, rivals: dict[str, dict[str, Any]]
) -> Entry:
    start = time.perf_counter()
    posterior = fitting.fit(data=(train.x, train.y), seed=seed, distributed=False, **settings)
    seconds = time.perf_counter() - start
    posterior.predictor = replace(posterior.predictor, columns=train.columns)
    sample = train.spread(_LOO_ROWS)
    seen, unseen = (posterior.predictive(part.x, torch.float64) for part in (sample, test))
    y_seen, y = (_as_fitted(part, posterior) for part in (sample, test))
    loo, basis = leave_one_out(seen, y_seen), _basis(posterior, settings, rivals)
    return Entry(posterior, seconds, unseen.log_prob(y), metrics.scores(unseen, y), loo, basis)


def _as_fitted(data: Data, posterior: Posterior) -> torch.Tensor:
    """The targets as the likelihood reads them, which turns one-hot rows into class numbers."""
    predictor = posterior.predictor
    return predictor.likelihood.targets(data.y, predictor.network.output_shape)


def _basis(
    posterior: Posterior, settings: dict[str, Any], rivals: dict[str, dict[str, Any]]
) -> str:
    """How an evidence was obtained. Two approximations differ by more than most models do."""
    method, results = fitting.resolve_method(settings["method"]), posterior.results
    form = results.get("structure") or getattr(method, "covariance", None)
    if isinstance(method, NNGP) and "elbo" in results:
        form = "sparse"
    basis = " ".join(filter(None, [form, posterior.notes["method"]]))
    if settings["parameters"] != "all":
        # Point estimates pay no Occam factor, so they must be the same ones.
        owner = next(name for name, other in rivals.items() if other["model"] is settings["model"])
        basis += f" on {settings['parameters']} of the network of {owner}"
    return basis + ", pretrained" * bool(settings.get("pretrained"))
