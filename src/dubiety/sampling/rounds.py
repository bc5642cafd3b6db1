"""The default method for a table: minibatch chains, in rounds, for as long as that pays."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import NumericalError
from dubiety.inference.method import Method, Run
from dubiety.model import compiled_joint
from dubiety.model.joint import Model
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime import randomness
from dubiety.runtime.checkpoints import resuming
from dubiety.runtime.jit import pointer
from dubiety.runtime.progress import Advance
from dubiety.sampling import compiled_chain
from dubiety.sampling.chains import MarkovChains, draws_within_budget
from dubiety.sampling.compiled_chain import AVERAGE, POSITION, PRECISION, Steps
from dubiety.sampling.kernels.density import Chains
from dubiety.sampling.leave_one_out import LeftOut, calibrated

_BATCH = 512
# Weights times rows, in a chain's first round on 3,000 rows; and what a row costs besides.
_WORK, _ROW_WORK = 1.6e9, 700
_FEWEST_STEPS = 600
# Chains, the draws of each, and the most rounds, by effort.
_QUICK, _USUAL, _LONG = (2, 12, 2), (4, 8, 5), (8, 12, 4)
# What the batches' noise adds to a temperature of 1, as a round begins and while it draws.
_HOT, _COOL = 0.8, 0.3
_MANY_BATCHES = 40  # beyond which a round is too few passes for steps as cool as that
_COOLING = 0.4  # the share of a round before its first draw
_LEAST_GAIN, _LEAST_SHARE = 0.02, 0.01  # in nats a row; and for classes, of the loss
_FEW = 3000  # rows times inputs
_LARGE_GROUP, _MOST_GROWTH = 100, (4, 100)  # weights; and its variance, and a small one's
_DEEPEST = 10.0  # a target without noise would else outrun single precision
_STUCK = 2.0  # nats a row
_POOL = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Rounds(Method):
    """Stochastic gradient Hamiltonian Monte Carlo, compiled for a dense network on a CPU.

    Each round is twice as long as the last. The fit ends with the first round that does not
    clearly improve the leave-one-out score, so a noisy table gets little time and a clean one much.
    """

    name = "sghmc in rounds"

    def fit(self, model: Model, run: Run) -> MarkovChains:
        count, draws, rounds = _QUICK if run.effort < 1 else _USUAL if run.effort == 1 else _LONG
        if len(model.data) <= _BATCH:  # few rows leave many modes, and cost little
            count, rounds = max(count, _USUAL[0]), max(rounds, 3)
        steps = _first_steps(model, run.effort * _USUAL[0] / count)
        count *= 1 + model.likelihood.has_classes  # a small probability takes more draws to find
        draws = draws_within_budget(model, count, None, draws)
        with run.progress("Sampling", steps * (2**rounds - 1)) as advance:
            sampler = Sampler(model, count, randomness.next_seed(run.generator), advance)
            last, scores = sampler.scored_round(steps, draws), []
            for _ in range(rounds - 1):
                before, last = last, sampler.scored_round(steps := 2 * steps, draws)
                scores.append(float(before.scores.mean()))
                if not _pays(before.scores, last.scores, model.likelihood.has_classes):
                    break
        listed = ", ".join(f"{score:.3f}" for score in [*scores, float(last.scores.mean())])
        text = (
            f"{count} local chains on batches of up to {_BATCH} rows; each took {sampler.taken:,} "
            f"steps, and kept {draws} draws of the last round (leave-one-out scores: {listed})"
        )
        zero = torch.zeros(count, device="cpu")
        chains = Chains(last.draws, last.log_joint(model), zero + sampler.step_size, zero)
        posterior = MarkovChains.of(model, chains, "the start of the first round", text, local=True)
        return calibrated(posterior, model) if model.likelihood.has_classes else posterior


def _first_steps(model: Model, effort: float) -> int:
    """Fewer steps where each is expensive, but many rows still get a pass."""
    rows = len(model.data)
    work = _WORK * (rows / 3000) ** 0.35 / (model.network.size + _ROW_WORK) / min(rows + 32, _BATCH)
    return math.ceil(max(_FEWEST_STEPS * effort**0.5, effort * max(work, 0.5 * rows / _BATCH)))


def _pays(before: Tensor, after: Tensor, has_classes: bool) -> bool:
    gains = after - before
    least = _LEAST_SHARE * -float(after.mean()) if has_classes else _LEAST_GAIN
    return float(gains.mean()) > max(least, float(gains.std()) / math.sqrt(len(gains)))


class Sampler:
    """So many chains of a model that `compiled_joint.suits`, from draws of its prior."""

    def __init__(
        self,
        model: Model,
        count: int,
        seed: int,
        advance: Advance = lambda _: None,
        batch_size: int = _BATCH,
    ) -> None:
        self._model, self._seed, self._advance = model, seed, advance
        rng = np.random.default_rng(seed)
        self._batches = compiled_joint.Batches.of(model, batch_size, rng)
        self._chains = _starts(model, count, rng)
        self._joints = compiled_joint.joints(model, self._batches, count)
        self._friction = 0.012 * min(len(self._batches.y), _MANY_BATCHES) ** 0.4
        self.taken, self.step_size = 0, 0.0

    def round(self, length: int, draws: int) -> Tensor:
        """Go on for `length` steps, of which the later give ``(draws, chains, D + H)``."""
        chains, rng = self._chains, np.random.default_rng([self._seed, self.taken])
        pool = rng.standard_normal(_POOL + chains.shape[2], chains.dtype)
        pool -= pool.mean()
        steps = [self._steps(length, rng) for _ in chains]
        least = _least_precisions(cast(GroupDensity, self._model.prior))
        # At first the prior's scales are fixed, and the noise is the same for all rows.
        settling = 0 if self.taken else length // 20
        level = cast(Any, self._model.likelihood.for_warm_start().kernel(self._batches.y.shape[1]))
        ends = np.linspace(length, _COOLING * length, draws, dtype=int)[::-1].tolist()
        spans = list(pairwise([0, settling, *ends]))
        kept = np.zeros_like(chains[:, AVERAGE], shape=(len(spans), *chains.shape[::2]))

        def arguments(c: int, span: tuple[int, int]) -> tuple[Any, ...]:
            free, joint = span[1] > settling, self._joints[c]
            joint = joint if free else joint._replace(settings=level.settings)
            options = (span, self.taken, self._friction, free, least, pool)
            return joint, self._batches, chains[c], steps[c], *options

        # Found once, since Numba takes a millisecond to work out these arguments' types.
        loop = pointer(compiled_chain.advance, *arguments(0, spans[-1]))

        def go(c: int, span: tuple[int, int]) -> None:
            loop(*arguments(c, span))

        with ThreadPoolExecutor(threads := min(torch.get_num_threads(), len(chains))) as workers:
            each: Callable[..., Any] = workers.map if threads > 1 else map
            for i, span in resuming(enumerate(spans), chains, kept):
                list(each(go, range(len(chains)), [span] * len(chains)))
                kept[i] = chains[:, AVERAGE]
                self._advance(span[1] - span[0])
        if not np.isfinite(chains).all():
            raise NumericalError("Sampling left the finite numbers. Try method='mclmc'.")
        self.taken, self.step_size = self.taken + length, float(steps[0].size[-1])
        return torch.from_numpy(kept[1:])

    def scored_round(self, length: int, draws: int) -> LeftOut:
        """A `round`, after which the best chain takes the place of any that is stuck far below."""
        found = LeftOut.of(self._model, self.round(length, draws))
        fit = found.fit.mean((0, 2)).numpy()
        if not (stuck := fit < np.median(fit) - _STUCK).any():
            return found
        source = np.where(stuck, fit.argmax(), np.arange(len(fit)))
        self._chains[:] = self._chains[source]
        return LeftOut.of(self._model, found.draws[:, source])

    def _steps(self, length: int, rng: np.random.Generator) -> Steps:
        """Long steps that cool to short ones.

        A prior can pull a network to zero before it has learned anything from few values, and zero
        is a mode. So there the data count for more at first. The noise may fall only slowly, or
        heavy tails would write off the rows that are last to be fitted.
        """
        batches, done = len(self._batches.y), (np.arange(length) + 0.5) / length
        haste = max(1, batches / _MANY_BATCHES)
        hot, cool = _HOT * haste, _COOL * haste**0.3
        heat = hot * (cool / hot) ** ((done - 0.1) / (_COOLING - 0.1)).clip(0, 1)
        rising = np.minimum(1, (self.taken + np.arange(length) + 1) / 20)
        first = (
            1.0
            if self.taken
            else min(1, cast(Tensor, self._model.data.sample.x).numel() / _FEW) ** 1.5
        )
        passes = np.tile(np.arange(batches), (length // batches + 1, 1))
        return Steps(
            rising * np.sqrt(2 * self._friction * heat / batches),
            first ** (1 - 10 * done).clip(0),
            _DEEPEST * np.minimum(1, (self.taken + done) / _COOLING),
            rng.permuted(passes, axis=1).ravel(),
            rng.integers(_POOL, size=length),
        )


def _least_precisions(prior: GroupDensity) -> np.ndarray:
    """For each weight. The batches' heat, however little, would swell a large group without limit.

    Only the data hold it back, and classes that can be told apart do not.
    """
    growth = torch.where(prior.sizes > _LARGE_GROUP, *_MOST_GROWTH)
    return (1 / growth / prior.variance)[prior.group].numpy()


def _starts(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    """Chains ``(count, ROWS, D + H)`` at draws of the prior, whose outputs are near zero."""
    network, prior, sample = model.network, cast(GroupDensity, model.prior), model.data.spread(512)
    variance = prior.variance[prior.group]
    weights = (
        torch.from_numpy(rng.normal(size=(count, network.size))).to(variance) * variance.sqrt()
    )
    for slot in list(network.layout)[-2:]:
        weights[:, slot.span] *= 0.1
    h = model.likelihood.start(network.forward_all(weights, sample.x), sample.y)
    states = torch.cat([weights, h], 1).numpy()
    chains = np.zeros((count, compiled_chain.ROWS, states.shape[1]), states.dtype)
    chains[:, POSITION] = chains[:, AVERAGE] = states
    chains[:, PRECISION, : network.size] = 1 / variance.numpy()
    return chains
