"""`fit`: the one way in, for every method."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dubiety import methods
from dubiety.data import Data, Rows, Shards, as_data, as_rows
from dubiety.data.weights import with_weights
from dubiety.ensembles.trained import TrainedNetworks
from dubiety.errors import InputError
from dubiety.inference import validation as validating
from dubiety.inference.identity import same_fit
from dubiety.inference.method import Run
from dubiety.inference.posterior import Posterior
from dubiety.methods import IVON, MAP, MCLMC, SGHMC, Ensemble, Laplace, Method
from dubiety.model import compiled_joint, likelihoods, priors
from dubiety.model.build import TRAINED_WORK, build_model
from dubiety.model.joint import Model
from dubiety.model.likelihoods import LikelihoodLike
from dubiety.model.priors import Hierarchical, Prior
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime import randomness, ranks
from dubiety.runtime.devices import without_autocast
from dubiety.runtime.files import PathLike
from dubiety.runtime.progress import Progress
from dubiety.runtime.ranks import Ranks
from dubiety.sampling.rounds import Rounds

EFFORTS = {"quick": 0.25, "default": 1.0, "thorough": 6.0}
# Multiply-adds in one pass over the data, up to which "auto" samples on all rows.
_SAMPLING_WORK = 3e8
_MANY_CLASSES = 100
_MANY_ROWS, _TABLE_WEIGHTS = 2000, 30_000  # from, and up to, which it samples in rounds
_SAMPLING_WEIGHTS = 200_000  # the most in a dense network that it samples on minibatches
_EXPORTED = [getattr(methods, name) for name in methods.__all__]
METHODS: dict[str, type[Method]] = {cls.name: cls for cls in _EXPORTED if cls is not Method}


@without_autocast()
def fit(
    model: nn.Module | list[nn.Module] | tuple[nn.Module, ...],
    data: Any,
    likelihood: LikelihoodLike,
    *,
    method: str | Method = "auto",
    prior: str | Prior = "auto",
    parameters: str | Sequence[str] = "auto",
    pretrained: bool = False,
    validation: Any = None,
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
        model: Any module that maps rows of inputs to rows of outputs. With `pretrained`, it may be
            a list of them, members or snapshots of one architecture, which become the draws.
        data: ``(X, y)`` as tensors or arrays, a `Dataset`, or a `DataLoader` or other iterable
            of batches. `X` may be a tuple or a mapping, for a module with several arguments.
        likelihood: ``"gaussian"``, ``"heteroscedastic"``, ``"student_t"``, ``"categorical"``,
            ``"bernoulli"``, ``"poisson"``, ``"negative_binomial"``, ``"ordinal"``, an object from
            `dubiety.likelihoods`, or a function from outputs to a `torch.distributions` object.
        method: ``"auto"``, a method's name, or its options object from `dubiety.methods`.
        prior: ``"auto"``, whose scales are learned, or an object from `dubiety.priors`.
        parameters: Which are random: ``"all"``, ``"last_layer"`` or name patterns. The rest
            are point estimates. ``"auto"`` is all that train, unless the method is ``"auto"`` and
            the network is pretrained and large: then it is the adapter, or else the last layer.
        pretrained: Whether the module's weights are already trained. They are then the starting
            point, and those outside `parameters` stay as they are.
        validation: Rows that the network was not trained on, in any form that `data` takes. They
            set the posterior's spread, and its temperature or noise. Processes that share a
            fit must each be given them all.
        sample_weight: A relative weight for each row of ``(X, y)``. Multiplying them all changes
            nothing, and zero drops a row.
        seed: The same seed gives the same posterior.
        progress: Whether to draw a bar. By default, on a terminal or in a notebook, if it is slow.
        effort: ``"quick"``, ``"default"`` or ``"thorough"``: how long a method runs, where its
            options leave that open.
        checkpoint: A file in which to keep the fit's progress, every `checkpoint_seconds`. The
            same call takes it up again, and gives what an unbroken run would have.
        checkpoint_seconds: The time between two saves of the checkpoint.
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
    if isinstance(model, list | tuple):
        if not pretrained or chosen is not None or parameters not in ("auto", "all"):
            raise InputError(
                "A list of networks needs pretrained=True, and takes no method or parameters."
            )
        chosen = TrainedNetworks.of(model)
        model = chosen.module()
    family, named = likelihoods.resolve(likelihood), "all" if parameters == "auto" else parameters
    options: dict[str, Any] = {"method": chosen, "likelihood": family, "prior": rule}
    options |= {"parameters": named, "pretrained": pretrained, "effort": effort, "validation": None}
    # The caller may have switched gradients off, which the reference path needs.
    with torch.inference_mode(False), torch.no_grad(), ranks.joined(distributed) as team:
        seed = team.first(seed)
        observed = _rows(data, sample_weight, seed, team)
        unseen = None if validation is None else validating.read(validation, seed)
        if unseen is not None and (checkpoint is not None or team.size > 1):
            options["validation"] = unseen.fingerprint()[0]
        with same_fit(model, observed, options, seed, team, checkpoint, checkpoint_seconds) as net:
            random = parameters if chosen is None else named
            joint = build_model(
                net, observed, family, rule, random if pretrained else "all", pretrained
            )
            run = Run(
                randomness.seeded(seed, joint.network.device),
                Progress(progress if team.rank == 0 else False),
                EFFORTS[effort],
                None if unseen is None else validating.for_model(unseen, joint),
            )
            return _fit(joint, chosen, rule, named, run)


def _fit(
    model: Model, method: Method | None, prior: Prior, parameters: str | Sequence[str], run: Run
) -> Posterior:
    """Settle which weights are random, and by what method, and run it."""
    network, given, notes = model.network, model.pretrained, {}
    if not given and len(names := network.matching(parameters)) < len(network.layout.slots):
        network.assign(MAP().fit(model, run).states[0, 0, : network.size])  # train them all first
        network.select(names)
        model = replace(model, prior=prior.bind(network.layout, network.weights), pretrained=True)
    if method is None:
        method, notes["why"] = _choose(model, prior, given)
    if model.data.sample.weight is not None and not method.takes_weights:
        raise InputError(f"{method.name} cannot take sample_weight. Use method='auto'.")
    notes = {"method": method.name} | notes | _describe(model, prior)
    posterior = _infer(method, model, run, scores_plain=given)
    posterior.notes = notes | posterior.notes
    posterior.results["method"] = method.name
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


def _choose(model: Model, prior: Prior, given: bool) -> tuple[Method, str]:
    """The most accurate method that ends in sensible time, and the reason.

    Weights that were `given` may have learned from other rows too, which a sampler would forget.
    """
    work, data, network = len(model.data) * model.network.work_per_row, model.data, model.network
    if given and isinstance(model.prior, GroupDensity) and Laplace().takes(model.likelihood):
        return Laplace(), "it keeps the trained network's own predictions as its mean"
    if model.pretrained and work > TRAINED_WORK:
        return Laplace(), "a trained network of this size is best left at its mode"
    if (
        model.likelihood.has_classes
        and network.structure.dense
        and math.prod(network.output_shape) > _MANY_CLASSES
    ):
        return Ensemble(members=4), "with this many classes, sampling is slow and underfits"
    is_table = isinstance(prior, Hierarchical) and prior.groups is not None
    is_like_one = len(data) > _MANY_ROWS and network.size <= _TABLE_WEIGHTS
    if (is_table or is_like_one) and not model.pretrained and compiled_joint.suits(model):
        return Rounds(), "compiled minibatch steps are the quickest way to an accurate posterior"
    streamed = not isinstance(data.own if isinstance(data, Shards) else data, Data)
    deep = not network.structure.dense or network.size > _SAMPLING_WEIGHTS
    large = work > _SAMPLING_WORK or streamed
    if deep and large and not model.pretrained and IVON().takes(model.likelihood):
        return IVON(), "it trains a deep network at about the cost of ordinary training"
    if work > _SAMPLING_WORK:
        return SGHMC(), "with this many rows and weights, sampling has to use minibatches"
    if streamed:
        return SGHMC(), "the rows are streamed, so sampling has to use minibatches"
    return MCLMC(), "the problem is small enough to sample on all rows, which is most accurate"


def _infer(method: Method, model: Model, run: Run, *, scores_plain: bool) -> Posterior:
    """Run `method`; on the fixed layers' outputs, where that saves running them again."""
    # A stream's would go to disk, which one pass does not repay.
    once = method.passes_once(model) and not isinstance(model.data, Data)
    reduced = model.on_features() if method.reuses_features and not once else model
    if run.validation is not None and reduced is not model:
        run = replace(run, validation=replace(model, data=run.validation).on_features().data)
    plain = None
    if run.validation is not None and scores_plain:
        plain = validating.plain_outputs(reduced, run.validation)
    posterior = method.fit(reduced, run)
    if run.validation is not None:
        posterior = validating.calibrated(posterior, reduced, run.validation, plain)
    if reduced is not model:
        model.network.assign(reduced.network.weights)
        predictor = replace(posterior.predictor, network=model.network)
        posterior = replace(posterior, predictor=predictor)
        posterior.notes["fixed layers"] = "run once for each row"
    return posterior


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
