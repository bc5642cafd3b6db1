"""What every sampler's run has: a start, a number of draws that fits in memory, a report."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from dubiety.errors import UndefinedError
from dubiety.inference import starts, training
from dubiety.inference.method import Run
from dubiety.inference.samples import Samples
from dubiety.inference.search import AnchoredPrior, Search
from dubiety.inference.sharing import Share
from dubiety.model.distributions.observation import LocationScale
from dubiety.model.joint import Model
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime import budget
from dubiety.sampling.diagnostics import Diagnostics
from dubiety.sampling.kernels.density import Chains

# Takes a model and starting states, and a `generator` and `advance` by name.
Sampler = Callable[..., Chains]

# What the draws may take, unless the user asks for a number of them.
_DRAW_BYTES = 256 << 20
# Vectors that a chain works with, besides its draws.
_WORKING = 16
_START_STEPS = 2000


def draws_within_budget(model: Model, chains: int, asked: int | None, usual: int) -> int:
    """The number of draws, within the memory budget."""
    size = model.network.size
    each = chains * size * model.network.dtype.itemsize
    draws = asked or min(usual, max(4, _DRAW_BYTES // each))
    budget.require(
        (draws + _WORKING) * each,
        f"{chains} chains of {draws:,} draws of {size:,} weights",
        "Use fewer draws or chains, or parameters='last_layer'.",
    )
    return draws


def anchored_plan(
    model: Model, effort: float, chains: int, batch_size: int | None
) -> training.Plan:
    """The warm start of a sampler that moves slowly, and so depends on where it begins."""
    plan = training.Plan.for_model(model, effort, None, batch_size)
    most = training.affordable_steps(model, effort, chains, plan.batch_size) / 2
    return replace(plan, steps=math.ceil(max(plan.steps, min(_START_STEPS * effort, most))))


def run_chains(
    model: Model,
    run: Run,
    count: int,
    plan: training.Plan,
    sampler: Sampler,
    steps: int,
    *,
    varying_noise: bool = False,
    anchored: bool = False,
) -> Chains:
    """Train `count` chains by `plan`, and then run the `sampler`, which takes so many `steps`.

    A mode has far smaller weights than a draw, which the automatic prior then holds small, and it
    may have fitted the noise. A sampler that is slow to forget that should be `anchored`: its
    chains start from the members of an ensemble, which are near draws.
    """
    with (
        run.progress("Sampling", plan.steps + steps) as advance,
        Share.of(model, count, run.generator) as share,
    ):
        own, generator = share.model, share.generator
        start = starts.dispersed(own, share.count, generator)
        if anchored and isinstance(own.prior, GroupDensity) and not own.pretrained:
            normal = cast(NormalDensity, own.prior.for_warm_start())
            prior, rates = (
                AnchoredPrior.drawn(normal, len(start), generator),
                training.rates_for(own, start),
            )
            search = Search(own, prior, rates, plan, replace(run, generator=generator), advance)
            start = search.modes(start).states[0]
        else:
            start = training.warm_start(
                own, start, plan, generator, advance, varying_noise=varying_noise
            )
        chains = sampler(own, start, generator=generator, advance=advance)
    return chains.gathered(share.ranks)


@dataclass(eq=False, repr=False, kw_only=True)
class MarkovChains(Samples):
    """`Samples` with `diagnostics`, and an export to ArviZ."""

    @classmethod
    def of(cls, model: Model, chains: Chains, plan: object, sampling: str, **judging: Any) -> Self:
        """The posterior of a finished run, which `Diagnostics.of` judges."""
        diagnostics = Diagnostics.of(model, chains, **judging)
        notes = {
            "warm start": "the weights given" if model.pretrained else str(plan),
            "sampling": sampling,
            "diagnostics": diagnostics.verdict,
        }
        results = {"diagnostics": diagnostics}
        return cls(predictor=model.predictor, states=chains.draws, notes=notes, results=results)

    def to_arviz(self) -> Any:
        """An ``xarray.DataTree`` for ArviZ, which needs the package ``arviz-base``.

        Its ``posterior`` holds each random parameter and, for real targets, ``noise_scale`` and
        ``noise_df``, in the user's units. ``sample_stats`` holds the log joint as ``lp``, and
        ``predictions`` the traces by which the run was judged.
        """
        try:
            from arviz_base import from_dict
        except ImportError as error:
            raise UndefinedError("The export needs `pip install arviz-base`.") from error
        network, states = self.predictor.network, self.states.flatten(0, 1)
        tensors = self._raw(states[:, : network.size])
        drawn = {name: tensors[name] for name in network.layout.slots}
        outputs = states.new_zeros(len(states), 1, *network.output_shape).flatten(1)[:, None]
        family = self.predictor.given(outputs, states[:, network.size :])
        if isinstance(family, LocationScale) and states.shape[1] > network.size:
            drawn["noise_scale"] = family.scale.expand_as(family.loc)[:, 0]
            if family.df is not None:
                drawn["noise_df"] = family.df.flatten()
        groups = {
            "posterior": {k: t.unflatten(0, self.states.shape[:2]) for k, t in drawn.items()},
            "sample_stats": {"lp": self.diagnostics.log_joint},
            "predictions": {"mean": self.diagnostics.predictions},
        }
        arrays: Any = {
            group: {name: t.transpose(0, 1).numpy(force=True) for name, t in members.items()}
            for group, members in groups.items()
        }
        return from_dict(arrays, sample_dims=["chain", "draw"], check_conventions=False)
