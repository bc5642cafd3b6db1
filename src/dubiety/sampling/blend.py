"""Microcanonical chains under two models of the noise, pooled into one posterior."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.inference.samples import Samples
from dubiety.model.joint import Model
from dubiety.model.likelihoods import StudentT
from dubiety.sampling import leave_one_out
from dubiety.sampling.chains import MarkovChains, run_chains
from dubiety.sampling.kernels.density import Chains
from dubiety.sampling.mclmc import MCLMC

_LIGHT_TAILS = 100.0  # degrees of freedom, of noise that is as good as normal


@dataclass(frozen=True, kw_only=True)
class Blend(Method):
    """`MCLMC` on a dense network, where the last `level` of the chains have constant normal noise.

    Flexible noise gives the better density, but writes off the rows that are hard to fit.
    Constant noise must fit them all, and gives the better mean. It is a special case of the
    flexible model, so all the draws are states of that one.
    """

    name = MCLMC.name
    chains: int
    level: int
    steps: int
    draws: int
    start_effort: float
    trial: bool = False  # a short run, which is judged on held-out rows and not by diagnostics

    def fit(self, model: Model, run: Run) -> Samples:
        course = MCLMC(chains=self.chains, draws=self.draws).course(model, self.steps)
        plan = training.Plan.for_model(model, self.start_effort)
        parts = [(model, self.chains - self.level)]
        parts += [(_levelled(model), self.level)] if self.level else []
        runs = []
        for part, count in parts:
            # With more rows than weights, the noise can be trained without overfitting.
            varying = part is model and len(model.data) >= model.network.size
            found = run_chains(
                part, run, count, plan, course.sample, course.steps, varying_noise=varying
            )
            runs.append(replace(found, draws=_as_flexible(model, part, found.draws)))
        chains = _side_by_side(runs)
        if self.trial:
            return Samples(predictor=model.predictor, states=chains.draws)
        level = f", {self.level} of them with constant normal noise" if self.level else ""
        text = f"{self.chains} local chains{level}; each took {course}"
        posterior = MarkovChains.of(model, chains, plan, text, local=True)
        return leave_one_out.calibrated(posterior, model)


def _levelled(model: Model) -> Model:
    likelihood = model.likelihood.for_warm_start()
    if isinstance(likelihood, StudentT):
        y = model.data.spread(len(model.data)).y
        likelihood = replace(likelihood, df=_LIGHT_TAILS).bind(y, y.new_ones(y.shape[1]))
    return model.using(likelihood=likelihood)


def _as_flexible(model: Model, part: Model, draws: Tensor) -> Tensor:
    """A copy of `part`'s draws, as the states of `model` that make the same predictions."""
    if part is model:
        return draws.clone()
    tails = [math.log(_LIGHT_TAILS - 2)] if isinstance(model.likelihood, StudentT) else []
    states = torch.cat([draws, draws.new_tensor(tails).expand(*draws.shape[:2], -1)], 2)
    for slot in list(model.network.layout)[-2:]:  # whose second halves move the noise
        states[..., slot.span.start + slot.size // 2 : slot.span.stop] = 0
    return states


def _side_by_side(runs: list[Chains]) -> Chains:
    return Chains(
        torch.cat([run.draws for run in runs], 1),
        torch.cat([run.log_density for run in runs], 1),
        torch.cat([run.step_size for run in runs]),
        torch.cat([run.divergent for run in runs]),
    )
