"""`fit`: the one way in, for every method."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dubiety import likelihoods, methods, priors, randomness
from dubiety.data import as_data
from dubiety.errors import InputError
from dubiety.likelihoods import Likelihood
from dubiety.methods import MAP, MCLMC, SGHMC, Laplace, Method
from dubiety.methods.base import Run
from dubiety.model import Model
from dubiety.posteriors import Posterior
from dubiety.priors import Prior
from dubiety.progress import Progress

EFFORTS = {"quick": 0.25, "default": 1.0, "thorough": 6.0}
# Multiply-adds in one pass over the data, up to which "auto" samples on all rows.
_SAMPLING_WORK, _TRAINED_WORK = 3e8, 2e7
_EXPORTED = [getattr(methods, name) for name in methods.__all__]
METHODS: dict[str, type[Method]] = {cls.name: cls for cls in _EXPORTED if cls is not Method}


def fit(
    model: nn.Module,
    data: Any,
    likelihood: str | Likelihood,
    *,
    method: str | Method = "auto",
    prior: str | Prior = "auto",
    parameters: str | Sequence[str] = "all",
    pretrained: bool = False,
    seed: int = 0,
    progress: bool | None = None,
    effort: str = "default",
) -> Posterior:
    """Infer a posterior over the weights of `model`, which is left untouched.

    Args:
        model: Any module that maps rows of inputs to rows of outputs.
        data: ``(X, y)`` as tensors or arrays, a `Dataset` or a `DataLoader`. `X` may be a tuple
            or a mapping, for a module with several arguments.
        likelihood: ``"gaussian"``, ``"heteroscedastic"``, ``"student_t"``, ``"categorical"``,
            ``"bernoulli"``, ``"poisson"``, or an object from `dubiety.likelihoods`.
        method: ``"auto"``, a method's name, or its options object from `dubiety.methods`.
        prior: ``"auto"``, whose scales are learned, or an object from `dubiety.priors`.
        parameters: Which are random: ``"all"``, ``"last_layer"`` or name patterns. The rest
            are point estimates.
        pretrained: Whether the module's weights are already trained. They are then the starting
            point, and those outside `parameters` stay as they are.
        seed: The same seed gives the same posterior.
        progress: Whether to draw a bar. By default, on a terminal or in a notebook, if it is slow.
        effort: ``"quick"``, ``"default"`` or ``"thorough"``: how long a method runs, where its
            options leave that open.

    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    >>> x = torch.linspace(-2, 2, 100)[:, None]
    >>> posterior = dubiety.fit(net, (x, x.sin() + (90 * x).sin() / 10), "gaussian")
    >>> near, far = posterior.predict([[0.0], [9.0]]).epistemic_std
    >>> bool(far > 5 * near)
    True
    """
    chosen, rule = resolve_method(method), priors.resolve(prior)
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise InputError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}.")
    # The caller may have switched gradients off, which the reference path needs.
    with torch.inference_mode(False), torch.no_grad():
        observed, family = as_data(data, seed), likelihoods.resolve(likelihood)
        joint = Model.build(
            model, observed, family, rule, parameters if pretrained else "all", pretrained
        )
        run = Run(
            randomness.seeded(seed, joint.network.device), Progress(progress), EFFORTS[effort]
        )
        if len(names := joint.network.matching(parameters)) < len(joint.network.layout.slots):
            joint = _train_the_rest(joint, names, rule, run)
        notes = _describe(joint, rule)
        if chosen is None:
            chosen, reason = _choose(joint)
            notes = {"why": reason} | notes
        posterior = chosen.fit(joint, run)
    posterior.notes = {"method": chosen.name} | notes | posterior.notes
    return posterior


def resolve_method(method: str | Method) -> Method | None:
    """The options object that a name stands for; `None` for ``"auto"``."""
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and (method == "auto" or method in METHODS):
        return None if method == "auto" else METHODS[method]()
    raise InputError(
        f"method must be one of auto, {', '.join(METHODS)} or an object from dubiety.methods, "
        f"not {method!r}."
    )


def _choose(model: Model) -> tuple[Method, str]:
    """The most accurate method that ends in sensible time, and the reason."""
    work = len(model.data) * model.network.work_per_row
    if model.pretrained and work > _TRAINED_WORK:
        return Laplace(), "a trained network of this size is best left at its mode"
    if work > _SAMPLING_WORK:
        return SGHMC(), "with this many rows and weights, sampling has to use minibatches"
    return MCLMC(), "the problem is small enough to sample on all rows, which is most accurate"


def _train_the_rest(model: Model, names: list[str], prior: Prior, run: Run) -> Model:
    """Train every weight, then leave only `names` random."""
    network = model.network
    network.assign(MAP().fit(model, run).states[0, 0, : network.size])
    network.select(names)
    return replace(model, prior=prior.bind(network.layout, network.weights), pretrained=True)


def _describe(model: Model, prior: Prior) -> dict[str, str]:
    network = model.network
    total = sum(tensor.numel() for tensor in network.tensors.values())
    return {
        "data": f"{len(model.data):,} rows",
        "network": f"{network.size:,} of {total:,} parameters are random; run by {network.path}",
        "likelihood": model.likelihood.name,
        "prior": repr(prior),
    }
