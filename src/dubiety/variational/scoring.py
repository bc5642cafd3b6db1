"""Scoring the stages of a run, on rows that they have not been trained on."""

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.data.rows import joined
from dubiety.inference import calibration, holdout, training
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.inference.method import Run
from dubiety.model.distributions.observation import Numeric
from dubiety.model.joint import Model
from dubiety.model.likelihoods.base import weighted
from dubiety.variational.schedule import Learner, Schedule, State

# Nats, over all the rows: within which two trials tie, and that one is charged for a calibration.
_TIE, _CALIBRATION_COST = 1.0, 1.0
# A fit has collapsed if it loses this many nats on each target, and this many in all.
_COLLAPSE_EACH, _COLLAPSE_TOTAL = 0.25, 8.0
_WORSENED_EACH, _WORSENED_TOTAL = 0.05, 1.0
# With more weights than rows, a fall in the noise's variance beyond this factor is overfitting.
_MOST_FALL = 1.25
# A trial whose noise needs a larger factor than this has plainly overfitted.
_OVERFITS = 1.5
# The most, as a share of that variance, that is added for rows that joined the training late.
_MOST_LATE = 0.1
# The most predictions, of one row by one draw, that make a score.
_MOST_PASSES = 16_000
_FEWEST_SEEN = 500
# Nats that a row usually gains by being trained on, at most.
_USUAL_GAIN = 0.1


def _standard_error(values: Tensor) -> float:
    """That of their mean; zero if it is not finite."""
    return float((values.var(correction=0) / len(values)).sqrt().nan_to_num(0, 0))


class Score(NamedTuple):
    """The rows' log predictive density under a `calibration`, less what that costs."""

    total: float
    calibration: Calibration
    each: Tensor  # each row's, before that cost

    @property
    def is_too_sure(self) -> bool:
        """Whether the state overfits, so that a warmer one may yet do better."""
        return self.calibration.noise > 1 or self.calibration.temperature > 1


@dataclass(frozen=True)
class Judge(Generic[State]):
    """Scores states that were trained on `model`, by so many `draws` at the `rows`."""

    learner: Learner[State]
    model: Model
    rows: Data
    source: str
    draws: int
    unseen: bool  # whether no weight has been trained on the rows
    validates: bool  # whether they are the user's, on which `fit` calibrates the posterior

    @classmethod
    def of(
        cls, learner: Learner[State], model: Model, schedule: Schedule, run: Run, share: float
    ) -> "Judge[State]":
        """One whose score costs a small part of training for a `share` of the schedule."""
        trained = share * schedule.plan.steps * schedule.plan.batch_size * schedule.draws
        passes = min(_MOST_PASSES, int(trained / 2))
        most = min(1000, max(200, passes // 8))
        seen, rows = holdout.split(model, run, most)
        source = "held-out rows" if run.validation is None else "validation rows"
        unseen = run.validation is not None or not (rows is None or model.pretrained)
        if rows is None:
            rows, source = model.data.spread(most), "training rows, as none could be held out"
        draws = 2 * min(64, max(2, passes // (2 * len(rows))))
        return cls(learner, seen, rows, source, draws, unseen, run.validation is not None)

    def score(self, state: State) -> Score:
        drawn = self._drawn(state, self.rows)
        plain = self._scored(drawn, Calibration())
        if not self.unseen:
            return plain
        found = calibration.measure(self.model.likelihood, drawn, ("temperature", "noise"))
        total, _, each = self._scored(drawn, found)
        if not (gain := total - plain.total) > _CALIBRATION_COST:
            return plain
        # A gain of z**2 / 2 means z standard errors, of which chance may well give 1.4.
        trust = 1 - gain**-0.5
        temperature, noise = (1 + trust * (k - 1) for k in (found.temperature, found.noise))
        found = Calibration(temperature=temperature, noise=noise)
        return Score(total - _CALIBRATION_COST, found, each)

    def tie(self, state: State, score: Score, other: Score) -> float:
        """The nats by which `other` may fall short of the `score` of `state`, and be as good.

        A regression that overfits gets worse as it trains on, and a few rows that flatter it also
        understate its noise. So it must then lead by a standard error.
        """
        error = _standard_error(score.each - other.each) * len(self.rows)
        return max(_TIE, error) if error > _TIE and self._overfits(state, score) else _TIE

    def overfits_badly(self, state: State, score: Score) -> bool:
        return score.calibration.noise > _OVERFITS and self._overfits(state, score)

    def _overfits(self, state: State, score: Score) -> bool:
        """Whether a regression scores its training rows two standard errors above these."""
        likelihood = self.model.likelihood
        if likelihood.has_classes or not self.unseen:
            return False
        seen = self._drawn(state, self.model.data.spread(max(_FEWEST_SEEN, len(self.rows))))
        gap = self._scored(seen, score.calibration).each.mean() - score.each.mean()
        return float(gap) > 2 * _standard_error(score.each)

    def carried(self, found: Calibration, trial: State, end: State) -> Calibration:
        """The calibration for `end`, trained on all rows, given that `found` for a `trial`.

        The noise is matched to the training errors, and widened by their optimism: how much more
        the errors fell on the held-out rows, once they were trained on, than on the others. Each
        row is compared with itself, so this is far less noisy than the held-out errors are.
        """
        if not self.unseen or self.validates:
            return Calibration()
        ends = self._drawn(end, self.rows)
        if end is trial or "noise" not in calibration.adjustable(self.model.likelihood, ends[0].h):
            return found
        seen = self.model.data.spread(max(_FEWEST_SEEN, len(self.rows)))
        fitted = self._drawn(end, seen)
        before, after = self._each(self._drawn(trial, self.rows))[0], self._each(ends)[0]
        # An unusually large gain is likely to be partly chance, so it loses a standard error.
        gains = after - before
        before += (gains.mean() - _USUAL_GAIN).clamp(min=0).minimum(gains.std() / len(gains) ** 0.5)
        held_before, held_after = self._variance(before, ends), self._variance(after, ends)
        scores, noise = self._each(fitted)
        seen_before = self._variance(self._each(self._drawn(trial, seen))[0], fitted)
        seen_after = self._variance(scores, fitted)
        wanted = seen_after + max(0, (held_before - held_after) - (seen_before - seen_after))
        # Rows that joined late may not be fitted as closely as the others, or be harder by chance.
        wanted += min(max(0, held_after - seen_after) / 2, _MOST_LATE * seen_after)
        if len(self.model.data) < self.model.network.size:
            wanted = max(wanted, held_before / _MOST_FALL)
        ratio = wanted / seen_after
        factor = math.sqrt(ratio * noise**2 + (ratio - 1) * self._doubt_over_noise(fitted))
        if found.noise > _OVERFITS:  # more training does not mend that
            factor = max(factor, found.noise)
        return Calibration(noise=factor) if math.isfinite(factor) else found

    def has_worsened(self, trial: Score, end: State) -> bool:
        """Whether `end` predicts the rows worse than a `trial` did, though it has had more."""
        loss = trial.total - self.score(end).total
        return loss > max(_WORSENED_TOTAL, _WORSENED_EACH * self._targets(self.rows))

    def has_collapsed(self, start: State, end: State) -> bool:
        """Whether `end` predicts the rows far worse than the first stage's `start` did."""
        steady = self.model if self.model.pretrained else training.optimisable(self.model)
        before = replace(self, model=steady).score(start).total
        loss = before - self._scored(self._drawn(end, self.rows), Calibration()).total
        return loss > max(_COLLAPSE_TOTAL, _COLLAPSE_EACH * self._targets(self.rows))

    def _each(self, drawn: list[Unseen]) -> tuple[Tensor, float]:
        """Each row's log predictive density at the best noise factor, and that factor."""
        likelihood = self.model.likelihood
        found = calibration.measure(likelihood, drawn, ("noise",))
        levels = (found.hyperparameters(likelihood, part.h) for part in drawn)
        logs = [likelihood.log_prob(u.f, u.rows.y, h) for u, h in zip(drawn, levels, strict=True)]
        return torch.cat([each.double().logsumexp(0) for each in logs]), found.noise

    def _variance(self, scores: Tensor, drawn: list[Unseen]) -> float:
        """In proportion to that of normal errors that would get these `scores`."""
        rows = joined(part.rows for part in drawn)[0]
        total = float(weighted(scores[None], rows.weight).sum())
        return math.exp(min(-2 * total / self._targets(rows), 700))

    def _doubt_over_noise(self, drawn: list[Unseen]) -> float:
        """The usual ratio of the draws' variance to the noise's."""
        family = self.model.likelihood.given(drawn[0].f, drawn[0].h)
        if not isinstance(family, Numeric):
            return 0.0
        return float((family.mean.var(0) / family.variance.mean(0)).nanmedian())

    def _drawn(self, state: State, rows: Data) -> list[Unseen]:
        return self.learner.posterior(self.model, state, self.draws).unseen(rows)

    def _scored(self, drawn: list[Unseen], found: Calibration) -> Score:
        """Processes agree on it, so that they stay in step."""
        each = calibration.scores(self.model.likelihood, drawn, found).cpu()
        each = self.model.data.ranks.first(each)
        total = float(each.sum())
        return Score(-math.inf if math.isnan(total) else total, found, each)

    def _targets(self, rows: Data) -> float:
        return calibration.total_weight(rows) * math.prod(self.model.predictor.target_shape)
