"""Training to modes, where held-out rows choose the prior's weight and set the noise.

At a mode, the automatic prior can flatten a network that has few rows, and can fail to stop one
from fitting its noise. So the prior's weight rises over several rounds of training, and the round
that best predicts the held-out rows is kept. A last round gives those rows back.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import calibration, holdout, training
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.inference.hyperparameters import fitted_hyperparameters
from dubiety.inference.method import Run
from dubiety.inference.samples import Samples
from dubiety.model.joint import Model
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime import randomness
from dubiety.runtime.progress import Advance

_WEAKEST, _STRONGEST = training.WEAKEST_PRIOR, 4.0
_MOST_ROUNDS, _ROUND_STEPS = 7, 80
_PRIOR_STD = 0.3  # of a correction's logarithm: the same few rows choose the round too
_HOPELESS = 0.3  # nats a row by which a round's training score is below the best held-out one
_MOST_ROWS = 2000  # that are held out or scored


@dataclass(frozen=True, eq=False)
class AnchoredPrior:
    """A `prior` to the power `weight`, centred for each state on its `anchors` ``(S, D)``."""

    prior: Density
    anchors: Tensor | None = None
    weight: float = 1.0

    @classmethod
    def drawn(cls, prior: NormalDensity, stack: int, generator: torch.Generator) -> "AnchoredPrior":
        """With anchors from `prior`, whose spread the modes keep where the data leave them free."""
        spread = prior.precision.rsqrt().nan_to_num(posinf=0)  # a flat prior pulls nowhere
        return cls(prior, spread * randomness.normal(spread, generator, stack))

    def log_prob(self, weights: Tensor) -> Tensor:
        return self.weight * self.prior.log_prob(self._centred(weights))

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        centred = self._centred(weights)
        # Only a normal prior is weighted, and its gradient is linear.
        self.prior.add_gradient(centred if self.weight == 1 else centred * self.weight, total)

    def for_warm_start(self) -> Density:
        return self

    def _centred(self, weights: Tensor) -> Tensor:
        return weights if self.anchors is None else weights - self.anchors


@dataclass(frozen=True)
class _Round:
    """The end of a round, and how it did on the held-out rows."""

    states: Tensor
    statistics: dict[str, Tensor]
    weight: float
    calibration: Calibration
    scores: Tensor  # of each row


def _chosen(rounds: list[_Round]) -> _Round:
    """The strongest prior within a nat of the best: a weaker one overfits in the last round.

    So many rows cannot show that an event is rarer than one in so many. That bounds what one row
    can cost a round, or else a single miss would hand the choice to a network that has collapsed.
    """
    scores = torch.stack([past.scores for past in rounds]).nan_to_num(-math.inf)
    rows = scores.shape[1]
    means = (scores - scores.amax(0)).clamp(min=-math.log(rows)).mean(1)
    return rounds[int((means >= means.max() - 1 / rows).nonzero()[-1])]


@dataclass(frozen=True)
class Search:
    """Trains a stack of states under `prior`, at these `rates`, within the `plan`."""

    model: Model
    prior: AnchoredPrior
    rates: Tensor
    plan: training.Plan
    run: Run
    advance: Advance

    def modes(self, start: Tensor) -> Samples:
        """The trained states, calibrated if any rows could be held out."""
        model, plan = self.model, self.plan
        automatic = isinstance(model.prior, GroupDensity)
        measurable = self._factors(start) if len(start) > 1 else []
        kept, held = model, None
        if automatic or measurable:
            kept, held = holdout.split(model, self.run, _MOST_ROWS, masking=True)
        first = self._train(training.optimisable(kept), start, plan.steps // 4, automatic)
        if held is None:
            steps = plan.steps - plan.steps // 4
            return self._posterior(self._train(model, first, steps, False))
        best = self._best_round(kept, held, first, self._weights(automatic))
        notes = {"prior weight": f"about {best.weight:.2g}, by held-out rows"} if automatic else {}
        model.network.reference.statistics = dict(best.statistics)
        if self.run.validation is not None:  # no row is missing, and `fit` calibrates
            return self._posterior(best.states, notes)
        before = self._noise(self._outputs(best.states, held))
        # A round is too short to settle at its weight, so its state belongs to a weaker one.
        weight = best.weight / 2 if automatic else 1.0
        states = self._round(model, best.states, plan.steps // 4, weight)
        found = replace(best.calibration, noise=self._noise_after(before, states, held))
        return self._posterior(states, notes).calibrated(found, f"from {len(held):,} held-out rows")

    def _weights(self, automatic: bool) -> list[float]:
        count = max(1, min(_MOST_ROUNDS, self.plan.steps // 2 // _ROUND_STEPS))
        if not automatic:
            return [1.0] * count
        if count == 1:
            return [math.sqrt(_WEAKEST * _STRONGEST)]
        return [_WEAKEST * (_STRONGEST / _WEAKEST) ** (i / (count - 1)) for i in range(count)]

    def _best_round(self, kept: Model, held: Data, states: Tensor, weights: list[float]) -> _Round:
        likelihood, reference, ranks = kept.likelihood, kept.network.reference, kept.data.ranks
        seen, rounds = kept.data.spread(_MOST_ROWS), list[_Round]()
        for weight in weights:
            states = self._with_noise_of(
                kept if rounds else training.optimisable(kept), states, held
            )
            states = self._round(kept, states, self.plan.steps // 2 // len(weights), weight)
            unseen = self._outputs(states, held)
            found = calibration.measure(
                likelihood, unseen, self._factors(states), prior_std=_PRIOR_STD
            )
            scores = calibration.scores(likelihood, unseen, found).cpu()
            fit = calibration.score(likelihood, self._outputs(states, seen), found)
            found, scores, fit = ranks.first(found), ranks.first(scores), ranks.first(fit)
            statistics = {name: stack.clone() for name, stack in reference.statistics.items()}
            rounds.append(_Round(states, statistics, weight, found, scores))
            if fit < max(float(past.scores.mean()) for past in rounds) - _HOPELESS:
                break
        return _chosen(rounds)

    def _noise_after(self, before: float, states: Tensor, held: Data) -> float:
        """The noise's factor after the last round, given that of the `held` rows `before` it.

        So few rows can understate it by chance. Its square is also that of all rows, plus what
        training took from the held-out ones; and the larger estimate is kept.
        """
        if "noise" not in self._factors(states):
            return 1.0
        every = self._outputs(states, self.model.data.spread(_MOST_ROWS))
        if self.model.likelihood.is_identifiable:  # the members' spread is no part of a residual
            every = [part.collapsed() for part in every]
        optimism = max(0.0, before**2 - self._noise(self._outputs(states, held)) ** 2)
        found = max(before, math.sqrt(self._noise(every) ** 2 + optimism))
        return self.model.data.ranks.first(found)

    def _noise(self, unseen: list[Unseen]) -> float:
        return calibration.measure(self.model.likelihood, unseen, ["noise"]).noise

    def _factors(self, states: Tensor) -> list[str]:
        """Those to measure. The spread is for rows unlike these, so it stays."""
        names = calibration.adjustable(self.model.likelihood, states[:, self.model.network.size :])
        return [name for name in names if name != "spread"]

    def _with_noise_of(self, model: Model, states: Tensor, held: Data) -> Tensor:
        """`states` with the noise levels of the `held` rows. Training residuals understate them."""
        size, likelihood = model.network.size, model.likelihood
        if not likelihood.noise_levels(states[:, size:]).numel():
            return states
        f, h = model.network.forward_all(states, held.x), states[:, size:]
        if likelihood.is_identifiable:
            start = h.mean(0, keepdim=True)
            h = fitted_hyperparameters(likelihood, f, held.y, held.weight, start=start)
        else:  # a mixture's components differ between members, so their levels all move as one
            each = [
                Unseen(own, level, held) for own, level in zip(f.split(1), h.split(1), strict=True)
            ]
            h = calibration.measure(likelihood, each, ["noise"]).hyperparameters(likelihood, h)
        return torch.cat([states[:, :size], h.expand(len(states), -1)], 1)

    def _round(self, model: Model, states: Tensor, steps: int, weight: float) -> Tensor:
        """Train with the noise's level held still."""
        rates = self.rates.clone()
        model.likelihood.noise_levels(rates[None, model.network.size :]).zero_()
        return self._ascend(model, states, steps, weight, rates)

    def _train(self, model: Model, states: Tensor, steps: int, weak: bool) -> Tensor:
        return self._ascend(model, states, steps, _WEAKEST if weak else 1.0, self.rates)

    def _ascend(
        self, model: Model, states: Tensor, steps: int, weight: float, rates: Tensor
    ) -> Tensor:
        model = replace(model, prior=replace(self.prior, weight=weight))
        plan = replace(self.plan, steps=max(1, steps))
        settings = (plan, self.run.generator, self.advance)
        until = training.converged(model, plan)
        return training.ascend(
            model, training.of_joint(model), states, rates, *settings, until=until
        )

    def _outputs(self, states: Tensor, rows: Data) -> list[Unseen]:
        return self._posterior(states).unseen(rows)

    def _posterior(self, states: Tensor, notes: dict[str, str] | None = None) -> Samples:
        return Samples(predictor=self.model.predictor, states=states[None], notes=notes or {})
