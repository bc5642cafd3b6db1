"""Training an ensemble's members together, each with its own anchor and its own unseen rows."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import training
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Continuous, Likelihood
from dubiety.model.likelihoods.base import Wrapper
from dubiety.model.priors.base import Density
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime.progress import Advance

_FOLDS = 10
_MOST_HELD = 400  # rows in a fold
_CHECKS = 16


@dataclass(frozen=True, eq=False)
class Anchored:
    """A prior that is centred, for each member, on that member's `anchors` ``(S, D)``."""

    prior: Density
    anchors: Tensor
    strength: Tensor  # of the pull; training may change it in place

    def log_prob(self, weights: Tensor) -> Tensor:
        return self.prior.log_prob(weights - self.anchors)

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        self.prior.add_gradient((weights - self.anchors).mul_(self.strength), total)

    def for_warm_start(self) -> Density:
        return self


@dataclass(frozen=True, eq=False)
class _FoldMasked(Wrapper):
    """A likelihood to which each member's `fold` is invisible. A last target holds the row's."""

    fold: Tensor  # (S, 1, 1)

    def gradient(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        by_f, by_h = self.inner.gradient(f, y[:, :-1], h, weight)
        return by_f.mul_(y[:, -1:] != self.fold), by_h


class Folds:
    """Members come in pairs, and each pair has a tenth of the rows that it never trains on.

    Training residuals understate the noise, and say nothing of overfitting; these rows do both.
    Two members' disagreement there tells how much of their error the spread already counts.
    Rows that are streamed or sharded cannot be told apart, and none are held out.
    """

    def __init__(self, model: Model, members: int, generator: torch.Generator) -> None:
        data, count = model.data.sample, min(_FOLDS, max(1, members // 2))
        rows, numbers = len(data), torch.arange(members).to(generator.device)
        each = min(rows // _FOLDS, _MOST_HELD) if data is model.data else 0
        held = torch.randperm(rows, generator=generator, device=generator.device)[: count * each]
        self.model, self.held, self.each = model, data[held], each
        self._member_fold, fold = numbers // 2 % count, numbers[:count].repeat_interleave(each)
        self._row_fold = data.y.new_full((rows, 1), -1)
        self._row_fold[held, 0] = fold.to(self._row_fold)
        self._blind = torch.stack([2 * fold, (2 * fold + 1).clamp(max=members - 1)])

    def masked(self, model: Model) -> Model:
        """`model`, with a gradient in which no member sees its fold."""
        if not isinstance(model.data, Data):
            return model
        likelihood = _FoldMasked(model.likelihood, self._member_fold[:, None, None])
        data = replace(model.data, y=torch.cat([model.data.y, self._row_fold], 1))
        return replace(model.using(likelihood=likelihood), data=data)

    def judge(self, states: Tensor, likelihood: Likelihood) -> float:
        """Set the noise level of `states` in place, and return their score on unseen rows."""
        network, y = self.model.network, self.held.y
        f = network.forward_all(states, self.held.x).take_along_dim(self._blind[:, :, None], 0)
        h = states[:, network.size :].mean(0, keepdim=True).repeat(2, 1)
        if isinstance(likelihood, Continuous) and likelihood.fixed_scale is None:
            h += likelihood.level_shift(_as_if_pooled(f, y), y, h)
            states[:, network.size :] = h[0]
        scores = likelihood.log_prob(f, y, h).logsumexp(0)
        return float(scores.mean().nan_to_num(-math.inf))


def _as_if_pooled(f: Tensor, y: Tensor) -> Tensor:
    """A pair's outputs ``(2, N, O)``, with their errors cut to those of many members' mean."""
    first, second = f[..., : y.shape[1]]
    error, apart = (first + second) / 2 - y, (first - second) / 2
    share = 1 - apart.square().mean(0) / error.square().mean(0).clamp(min=1e-30)
    pooled = f.clone()
    pooled[..., : y.shape[1]] = y + error * share.clamp(min=0.25).sqrt()
    return pooled


def train(
    model: Model,
    prior: Density,
    start: Tensor,
    rates: Tensor,
    plan: training.Plan,
    generator: torch.Generator,
    advance: Advance,
) -> Tensor:
    """The members ``(S, D + H)``, as they were when they did best on the rows held out.

    Noise that depends on the input is held constant at first, lest it explain away the rows that
    are not yet fitted. On few rows, the pull of automatic anchors fades over the middle half of
    the steps, so that the rows held out choose its strength too.
    """
    folds = Folds(model, len(start), generator)
    stages = [replace(stage, prior=prior) for stage in (model.for_warm_start(), model)]
    gradients = [training.of_joint(folds.masked(stage)) for stage in stages]
    best, every = SimpleNamespace(states=start, score=-math.inf), math.ceil(plan.steps / _CHECKS)
    likelihood, rates = model.likelihood, rates.clone()
    if folds.each and isinstance(likelihood, Continuous):
        rates[model.network.size : len(rates) - likelihood.learns_tails] = 0  # `judge` sets these

    def gradient(states: Tensor, batch: Data, step: int) -> Tensor:
        stage = step >= plan.steps // 4
        if folds.each and isinstance(prior, Anchored) and isinstance(model.prior, GroupDensity):
            prior.strength.fill_(model.prior_weight ** min(2, max(0, 4 * step / plan.steps - 1)))
        if folds.each and (step + 1) % every == 0:
            score = folds.judge(states, stages[stage].likelihood)
            if score > best.score and (stage or not getattr(likelihood, "varies", False)):
                best.states, best.score = states.clone(), score
        return gradients[stage](states, batch, step)

    marked = folds.masked(model)
    last = training.ascend(marked, gradient, start, rates, plan, generator, advance, best)
    if not folds.each or folds.judge(last, likelihood) >= best.score:
        return last
    if model.network.reference.statistics:  # BatchNorm's belong to the last step, not the best
        settle = (best.states, 0 * rates, replace(plan, steps=50), generator)
        training.ascend(marked, gradients[1], *settle, lambda _: None)
    return best.states
