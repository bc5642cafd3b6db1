"""`fit`: the one way in, for every method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dubiety import methods
from dubiety.data import Data, Rows, Shards, as_data, as_rows
from dubiety.data.weights import with_weights
from dubiety.errors import InputError
from dubiety.inference.identity import same_fit
from dubiety.inference.method import Run
from dubiety.inference.posterior import Posterior
from dubiety.methods import MAP, MCLMC, SGHMC, Ensemble, Laplace, Method
from dubiety.model import likelihoods, priors
from dubiety.model.build import build_model
from dubiety.model.joint import Model
from dubiety.model.likelihoods import LikelihoodLike
from dubiety.model.priors import Prior
from dubiety.runtime import randomness, ranks
from dubiety.runtime.files import PathLike
from dubiety.runtime.progress import Progress
from dubiety.runtime.ranks import Ranks

EFFORTS = {"quick": 0.25, "default": 1.0, "thorough": 6.0}
# Multiply-adds in one pass over the data, up to which "auto" samples on all rows.
SAMPLING_WORK, _TRAINED_WORK = 3e8, 2e7
_SAMPLING_WEIGHTS = 20_000_000
_EXPORTED = [getattr(methods, name) for name in methods.__all__]
METHODS: dict[str, type[Method]] = {cls.name: cls for cls in _EXPORTED if cls is not Method}


def fit(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    method: str | Method = "auto",
    prior: str | Prior = "auto",
    parameters: str | Sequence[str] = "all",
    pretrained: bool = False,
    sample_weight: Any = None,
    seed: int = 0,
    progress: bool | None = None,
    effort: str = "default",
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    distributed: bool = True,
) -> Posterior:
    """Infer a posterior over the weights of `model`, which is left untouched.

    Args:
        model: Any module that maps rows of inputs to rows of outputs.
        data: ``(X, y)`` as tensors or arrays, a `Dataset`, or a `DataLoader` or other iterable
            of batches. `X` may be a tuple or a mapping, for a module with several arguments.
        likelihood: ``"gaussian"``, ``"heteroscedastic"``, ``"student_t"``, ``"categorical"``,
            ``"bernoulli"``, ``"poisson"``, ``"negative_binomial"``, ``"ordinal"``, an object from
            `dubiety.likelihoods`, or a function from outputs to a `torch.distributions` object.
        method: ``"auto"``, a method's name, or its options object from `dubiety.methods`.
        prior: ``"auto"``, whose scales are learned, or an object from `dubiety.priors`.
        parameters: Which are random: ``"all"``, ``"last_layer"`` or name patterns. The rest
            are point estimates.
        pretrained: Whether the module's weights are already trained. They are then the starting
            point, and those outside `parameters` stay as they are.
        sample_weight: A relative weight for each row of ``(X, y)``. Multiplying them all changes
            nothing, and zero drops a row.
        seed: The same seed gives the same posterior.
        progress: Whether to draw a bar. By default, on a terminal or in a notebook, if it is slow.
        effort: ``"quick"``, ``"default"`` or ``"thorough"``: how long a method runs, where its
            options leave that open.
        checkpoint: A file in which to keep the fit's progress, every `checkpoint_seconds`. The
            same call takes it up again, and gives what an unbroken run would have.
        distributed: Whether the processes of `torch.distributed`, if it has been initialised,
            share this fit. Each of them must then make the call.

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
    family = likelihoods.resolve(likelihood)
    options: dict[str, Any] = {"method": chosen, "likelihood": family, "prior": rule}
    options |= {"parameters": parameters, "pretrained": pretrained, "effort": effort}
    # The caller may have switched gradients off, which the reference path needs.
    with torch.inference_mode(False), torch.no_grad(), ranks.joined(distributed) as team:
        seed = team.first(seed)
        observed = _rows(data, sample_weight, seed, team)
        with same_fit(model, observed, options, seed, team, checkpoint, checkpoint_seconds) as net:
            random = parameters if pretrained else "all"
            joint = build_model(net, observed, family, rule, random, pretrained)
            generator = randomness.seeded(seed, joint.network.device)
            run = Run(generator, Progress(progress if team.rank == 0 else False), EFFORTS[effort])
            if len(names := joint.network.matching(parameters)) < len(joint.network.layout.slots):
                joint = _train_the_rest(joint, names, rule, run)
            notes = _describe(joint, rule)
            if chosen is None:
                chosen, reason = _choose(joint)
                notes = {"why": reason} | notes
            if joint.data.sample.weight is not None and not chosen.takes_weights:
                raise InputError(f"{chosen.name} cannot take sample_weight. Use method='auto'.")
            posterior = _infer(chosen, joint, run)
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


def _rows(data: Any, sample_weight: Any, seed: int, team: Ranks) -> Rows:
    if sample_weight is None:
        return Shards.of(data, team) if isinstance(data, Data) else as_rows(data, seed, team)
    if not isinstance(data, Data | tuple | list | Mapping):
        raise InputError("sample_weight needs data as (X, y), whose rows have a known order.")
    if team.size > 1:
        raise InputError("sample_weight cannot be shared among processes; use distributed=False.")
    return with_weights(data if isinstance(data, Data) else as_data(data, seed), sample_weight)


def _choose(model: Model) -> tuple[Method, str]:
    """The most accurate method that ends in sensible time, and the reason."""
    work, data = len(model.data) * model.network.work_per_row, model.data
    if model.pretrained and work > _TRAINED_WORK:
        return Laplace(), "a trained network of this size is best left at its mode"
    if model.network.size > _SAMPLING_WEIGHTS:
        return Ensemble(members=4), "with this many weights, samplers' draws would not fit"
    if work > SAMPLING_WORK:
        return SGHMC(), "with this many rows and weights, sampling has to use minibatches"
    if not isinstance(data.own if isinstance(data, Shards) else data, Data):
        return SGHMC(), "the rows are streamed, so sampling has to use minibatches"
    return MCLMC(), "the problem is small enough to sample on all rows, which is most accurate"


def _infer(method: Method, model: Model, run: Run) -> Posterior:
    """Run `method`; on the fixed layers' outputs, where that saves running them again."""
    # A stream's would go to disk, which one pass does not repay.
    once = method.passes_once(model) and not isinstance(model.data, Data)
    reduced = model.on_features() if method.reuses_features and not once else model
    posterior = method.fit(reduced, run)
    if reduced is not model:
        model.network.assign(reduced.network.weights)
        predictor = replace(posterior.predictor, network=model.network)
        posterior = replace(posterior, predictor=predictor)
        posterior.notes["fixed layers"] = "run once for each row"
    return posterior


def _train_the_rest(model: Model, names: list[str], prior: Prior, run: Run) -> Model:
    """Train every weight, then leave only `names` random."""
    network = model.network
    network.assign(MAP().mode(model, run)[0, : network.size])
    network.select(names)
    return replace(model, prior=prior.bind(network.layout, network.weights), pretrained=True)


def _describe(model: Model, prior: Prior) -> dict[str, str]:
    network = model.network
    total = sum(tensor.numel() for tensor in network.tensors.values())
    return {
        "data": f"{len(model.data):,} rows" + _where(model.data),
        "network": f"{network.size:,} of {total:,} parameters are random; run by {network.path}",
        "likelihood": model.likelihood.name,
        "prior": repr(prior),
    }


def _where(data: Rows) -> str:
    if isinstance(data, Shards):
        held = "each given them all" if data.everything else "each with its own"
        return f", over {data.ranks.size} processes, {held}"
    return "" if isinstance(data, Data) else ", streamed"
