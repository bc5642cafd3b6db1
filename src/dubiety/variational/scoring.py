"""Scoring the stages of a run, on rows that they have not been trained on."""

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from dubiety.data import Data
from dubiety.inference import calibration, holdout, training
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.inference.method import Run
from dubiety.model.distributions.observation import Numeric
from dubiety.model.joint import Model
from dubiety.variational.schedule import Learner, Schedule, State

# Nats, over all the rows, that a trial is charged for needing a calibration.
_CALIBRATION_COST = 1.0
# A fit has collapsed if it loses this many nats on each target, and this many in all.
_COLLAPSE_EACH, _COLLAPSE_TOTAL = 0.25, 8.0
_WORSENED_EACH, _WORSENED_TOTAL = 0.05, 1.0
# With more weights than rows, a fall in the noise's variance beyond this factor is overfitting.
_MOST_FALL = 2.0
# The most predictions, of one row by one draw, that make a score.
_MOST_PASSES = 16_000


class Score(NamedTuple):
    """The rows' log predictive density under a `calibration`, less what that costs."""

    total: float
    calibration: Calibration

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
        return cls(learner, seen, rows, source, draws, unseen)

    def score(self, state: State) -> Score:
        drawn = self._drawn(state, self.rows)
        plain = Score(self._total(drawn), Calibration())
        if not self.unseen:
            return plain
        found = calibration.measure(self.model.likelihood, drawn, ("temperature", "noise"))
        gain = self._total(drawn, found) - plain.total
        if not gain > _CALIBRATION_COST:
            return plain
        # A gain of z**2 / 2 means z standard errors, of which chance may well give 1.4.
        trust = 1 - gain**-0.5
        temperature, noise = (1 + trust * (k - 1) for k in (found.temperature, found.noise))
        total = plain.total + gain - _CALIBRATION_COST
        return Score(total, Calibration(temperature=temperature, noise=noise))

    def carried(self, found: Calibration, trial: State, end: State) -> Calibration:
        """The calibration for the state `end`, given that `found` for an earlier `trial`.

        The variance that the trial's training errors missed is carried over as it is, not as a
        ratio: a network that overfits goes on lowering those errors, but not its others.
        """
        if not self.unseen or self.model.likelihood.has_classes:
            return found
        fall = math.exp(self._log_noise(trial) - self._log_noise(end))
        variance = 1 + (found.noise**2 - 1) * (fall if found.noise > 1 else 1)
        if len(self.model.data) < self.model.network.size:
            variance = max(variance, found.noise**2 * fall / _MOST_FALL)
        return replace(found, noise=math.sqrt(variance))

    def has_worsened(self, trial: Score, end: State) -> bool:
        """Whether `end` predicts the rows worse than a `trial` did, though it has had more."""
        loss = trial.total - self.score(end).total
        return loss > max(_WORSENED_TOTAL, _WORSENED_EACH * self._targets(self.rows))

    def has_collapsed(self, start: State, end: State) -> bool:
        """Whether `end` predicts the rows far worse than the first stage's `start` did."""
        steady = self.model if self.model.pretrained else training.optimisable(self.model)
        before = replace(self, model=steady).score(start).total
        loss = before - self._total(self._drawn(end, self.rows))
        return loss > max(_COLLAPSE_TOTAL, _COLLAPSE_EACH * self._targets(self.rows))

    def _log_noise(self, state: State) -> float:
        """The mean log variance of the noise, at the rows."""
        families = [self.model.likelihood.given(u.f, u.h) for u in self._drawn(state, self.rows)]
        logs = [float(f.variance.log().mean()) for f in families if isinstance(f, Numeric)]
        return sum(logs) / max(1, len(logs))

    def _drawn(self, state: State, rows: Data) -> list[Unseen]:
        return self.learner.posterior(self.model, state, self.draws).unseen(rows)

    def _total(self, drawn: list[Unseen], found: Calibration | None = None) -> float:
        """Processes agree on it, so that they stay in step."""
        mean = calibration.score(self.model.likelihood, drawn, found or Calibration())
        total = mean * sum(calibration.total_weight(part.rows) for part in drawn)
        return self.model.data.ranks.first(-math.inf if math.isnan(total) else total)

    def _targets(self, rows: Data) -> float:
        return calibration.total_weight(rows) * math.prod(self.model.predictor.target_shape)
