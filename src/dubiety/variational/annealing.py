"""Choosing a variational method's temperature, the weight of its divergence from the prior.

Each independent source of noise in the weights costs up to half a nat of fit, so at temperature 1
the bound often prefers a network that ignores its data. One run therefore starts cold and warms in
stages, each scored on held-out rows. It then goes back to the best stage, and finishes on all rows.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from dubiety.errors import CollapseWarning
from dubiety.inference.calibration import Calibration
from dubiety.inference.method import Run
from dubiety.inference.posterior import Posterior
from dubiety.model.joint import Model
from dubiety.variational.schedule import Learner, Role, Schedule, Stage, State, is_linear
from dubiety.variational.scoring import Judge, Score

_Posterior = TypeVar("_Posterior", bound=Posterior)

# The shares of the steps for the first stage, and for each temperature that is tried.
_FIRST, _TRIAL = 0.3, 0.08
_TRIALS, _EXTRA_TRIALS, _FEWEST_TRIAL_STEPS = 5, 3, 10
# The coldest trial gives the noise the cost that so many weights have at temperature 1: for each
# row, for each row if they are trained already, and at the least.
_PER_ROW, _PER_ROW_IF_TRAINED, _FEWEST_WEIGHTS = 1 / 3, 1 / 10, 1000
# Nats over all held-out rows. A trial that loses so many ends the search.
_WORSE = 3.0


@dataclass(frozen=True)
class Annealed(Generic[State]):
    state: State
    notes: dict[str, str]
    calibration: Calibration

    def describe(self, posterior: _Posterior) -> _Posterior:
        """`posterior`, which is that of `state`, with what the run found."""
        posterior = replace(posterior, notes=posterior.notes | self.notes)
        if self.calibration == Calibration():
            return posterior
        return posterior.calibrated(self.calibration, "from the held-out rows")


def temperatures(model: Model) -> list[float]:
    """Those to try, coldest first. The more weights for each row, the colder they start."""
    rows, size = model.total_weight, model.network.size
    noisy = (
        rows * _PER_ROW_IF_TRAINED if model.pretrained else max(rows * _PER_ROW, _FEWEST_WEIGHTS)
    )
    halvings = max(_TRIALS - 1, round(math.log2(size / noisy)))
    return [2.0 ** (k - halvings) for k in range(_TRIALS)]


def anneal(learner: Learner[State], model: Model, schedule: Schedule, run: Run) -> Annealed[State]:
    """Train at the schedule's temperature or, if it has none, at the one that predicts best."""
    (ladder, source), given = _ladder(model, schedule), schedule.temperature
    judge = Judge.of(learner, model, schedule, run, _TRIAL) if len(ladder) > 1 else None
    seen, temperature, found = judge.model if judge else model, ladder[-1], Calibration()
    with run.progress("Training", schedule.plan.steps) as advance:
        first = Stage(seen, ladder[0], schedule.part(_FIRST), run.generator, advance, "first")
        start, stages = learner.train(learner.start(seen), first), [first]
        # A first stage that converges early shortens the others in proportion.
        length = first.taken.steps / first.plan.steps or 1

        def train(state: State, temperature: float, role: Role) -> State:
            trials = min(_TRIALS, len(stages) - 1)
            share = 1 - _FIRST - _TRIAL * trials if role == "last" else _TRIAL
            rows, part = model if role == "last" else seen, schedule.part(share * length)
            stages.append(Stage(rows, temperature, part, run.generator, advance, role))
            return learner.train(state, stages[-1])

        if judge and not given:
            extra = _EXTRA_TRIALS if schedule.stops_early else 0  # a given length is kept
            temperature, best, score = _search(ladder, extra, start, train, judge)
            state = train(best, temperature, "last")
            if judge.has_worsened(score, state):  # a collapse can take longer than a trial
                state = best
            source = f"chosen on {len(judge.rows):,} {judge.source}"
            found = judge.carried(score.calibration, best, state)
        else:
            state = train(start, temperature, "last")
    steps = sum(stage.taken.steps for stage in stages)
    notes = {
        "training": f"{steps:,} steps on batches of {schedule.plan.batch_size:,} rows",
        "temperature": f"{temperature:.2g}, {source}",
    }
    if judge and given and judge.has_collapsed(start, state):
        notes["warning"] = (
            f"At temperature={given:g} the fit has collapsed: it predicts far worse than it did at "
            f"{ladder[0]:.2g}. Leave temperature unset, and it is chosen on held-out rows."
        )
        warnings.warn(notes["warning"], CollapseWarning, stacklevel=2)
    return Annealed(state, notes, found)


def _search(
    ladder: list[float],
    extra: int,
    state: State,
    train: Callable[[State, float, Role], State],
    judge: Judge[State],
) -> tuple[float, State, Score]:
    """The warmest trial that predicts about as well as any.

    Up to `extra` trials go beyond the `ladder`, for as long as the last one overfits badly.
    """
    best, overfits = None, False
    for temperature in [*ladder, *(ladder[-1] * 2**k for k in range(1, extra + 1))]:
        state = train(state, temperature, "retrial" if overfits else "trial")
        score = judge.score(state)
        if best is None or score.total > best[1].total:
            best = (state, score)
        loss, tie = best[1].total - score.total, judge.tie(*best, score)
        # Such a trial is too warm. If it scores well, that is because it has trained for longer.
        too_soft = score.calibration.temperature < 1 and temperature > ladder[0]
        if not loss > tie:
            chosen = (temperature / 2 if too_soft else temperature, state, score)
        if too_soft or (loss > max(tie, _WORSE) and not score.is_too_sure):
            break
        overfits = judge.overfits_badly(state, score)
        if temperature >= ladder[-1] and not overfits:
            break
    return chosen


def _ladder(model: Model, schedule: Schedule) -> tuple[list[float], str]:
    """The temperatures to train at, and the reason for the last, unless they are to be tried."""
    ladder = [min(1, schedule.warmth * temperature) for temperature in temperatures(model)]
    given = schedule.temperature
    if is_linear(model) and not model.pretrained:
        return [given or 1.0], "as asked" if given else "since the model is linear"
    if given:
        return sorted({min(ladder[0], given), given}), "as asked"
    if schedule.plan.steps * _TRIAL < _FEWEST_TRIAL_STEPS:
        return ladder[:1], "since there are too few steps to try others"
    return ladder, ""
