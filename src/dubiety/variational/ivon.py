"""Improved variational online Newton, whose preconditioner is the posterior's precision."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import starts, training
from dubiety.inference.method import Method, Run
from dubiety.model.joint import Model
from dubiety.runtime.fast_normals import NormalPool
from dubiety.variational import annealing
from dubiety.variational.normal import VariationalNormal
from dubiety.variational.posterior import Variational
from dubiety.variational.schedule import FEW_ROWS, Schedule, Stage, Training, magnitudes, rates_for

_MOMENTUM, _MEMORY = 0.9, 0.99
# A weight's first standard deviation, and its step, as shares of its tensor's natural size.
_NOISY_SCALE, _NOISY_RATE, _NARROW_SCALE = 0.35, 0.1, 0.03
# The precision forgets its past over so many epochs, but over no fewer than so many steps.
_MEMORY_EPOCHS, _FEWEST_MEMORY_STEPS = 30, 200
# The most that one noisy estimate moves a precision, as a share of it.
_MOST_CHANGE = 0.5
# Its noise follows the temperature slowly, so it bears a warmer start than the other methods do.
_WARMTH, _SMALL_WARMTH = 1.5, 0.5  # the second for a small dense network
_BATCH_SIZE, _EPOCHS, _FEWEST_STEPS = 64, 30, 1500


class Newton:
    """Algorithm 1 of Shen et al. (2024), in terms of the precision ``s = ess * (h + delta)``.

    With ``g`` the gradient of the log joint at the draw ``m + e / sqrt(s)``, the estimate of the
    precision is ``-g e sqrt(s)``. If that is ``s (1 + x / r)``, where ``r`` is ``1 - beta_2``, then
    ``s`` is multiplied by ``1 + x + x**2 / 2``, which is positive. The mean moves along the
    momentum over ``s``.

    It departs from the paper in three ways. The prior's gradient is part of ``g``, so that any
    prior will do; ``x`` is clipped; and in place of a learning rate, each tensor's moves are scaled
    to the size that Adam's would have.
    """

    resumable: tuple[str, ...] = ("precision", "momentum", "squares", "noise")

    def __init__(
        self, precision: Tensor, rates: Tensor, sizes: list[int], renewal: float, noise: NormalPool
    ) -> None:
        self.precision, self.momentum = precision, torch.zeros_like(precision)
        self._rates = torch.stack([part[0] * len(part) ** 0.5 for part in rates.split(sizes)])
        self.squares = torch.zeros_like(self._rates)
        self._sizes, self._renewal, self.noise = sizes, renewal, noise

    def draw(self, position: Tensor) -> Tensor:
        """The state ``(1, P)`` at which the next gradient is to be taken."""
        self._offset = self.precision.rsqrt().mul_(self.noise(len(self.precision)))
        return position + self._offset

    def update(self, position: Tensor, gradient: Tensor, step: int, share: float) -> None:
        g, s = gradient[0], self.precision
        x = self._offset.mul_(g).add_(1).mul_(-self._renewal * share)
        x.clamp_(-_MOST_CHANGE, _MOST_CHANGE)
        s.mul_(x.add_(1).square_().add_(1).div_(2))
        self.momentum.lerp_(g, 1 - _MOMENTUM)
        lengths = [torch.linalg.vector_norm(part) for part in (g / s).split(self._sizes)]
        self.squares.lerp_(torch.stack(lengths).square_(), 1 - _MEMORY)
        debias = (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        rates = (self._rates * (share * debias) / self.squares.sqrt()).nan_to_num_(0, 0)
        moves = (self.momentum / s).split(self._sizes)
        for mean, move, rate in zip(position[0].split(self._sizes), moves, rates, strict=True):
            mean.addcmul_(move, rate)


def _natural_sizes(model: Model, state: Tensor) -> Tensor:
    """The size that each entry of a random `state` has, or soon will."""
    sizes = torch.full_like(state, 0.1)
    for slot in model.network.layout:
        if len(slot.shape) > 1:
            sizes[slot.span] = slot.fan_in**-0.5
    return sizes


def _starts_noisy(model: Model) -> bool:
    """Noise regularises a new classifier. A regression would take it for noise in the targets."""
    return model.likelihood.has_classes and not model.pretrained


@dataclass(frozen=True)
class _State:
    mean: Tensor
    precision: Tensor
    temperature: float | None = None  # at which the precision was learned

    @property
    def q(self) -> VariationalNormal:
        return VariationalNormal(self.mean, self.precision.rsqrt())


@dataclass(frozen=True)
class _Learner:
    generator: torch.Generator

    def start(self, model: Model) -> _State:
        mean = starts.initial(model, 1, self.generator)[0]
        if _starts_noisy(model):
            return _State(mean, (_NOISY_SCALE * _natural_sizes(model, mean)) ** -2)
        return _State(mean, (_NARROW_SCALE * magnitudes(model, mean)) ** -2)

    def train(self, state: _State, stage: Stage) -> _State:
        model = training.optimisable(stage.model) if stage.is_warm_start else stage.model
        model, width = stage.tempered(model), len(state.mean)
        sizes = [slot.size for slot in model.network.layout] + [1] * (width - model.network.size)
        noise = NormalPool(state.mean, self.generator)
        memory = _MEMORY_EPOCHS * len(model.data) / stage.plan.batch_size
        renewal = 1 / max(_FEWEST_MEMORY_STEPS, memory)
        # The Hessian stays as it is, and the effective sample size changes.
        precision = state.precision * ((state.temperature or stage.temperature) / stage.temperature)
        rates = rates_for(model, state.mean)
        if _starts_noisy(stage.model):
            rates = _NOISY_RATE * _natural_sizes(model, state.mean)
        rule = Newton(precision, rates, sizes, renewal, noise)

        def gradient(position: Tensor, batch: Data, _: int) -> Tensor:
            return model.gradient(rule.draw(position), batch)

        mean = stage.ascend(gradient, state.mean, rule, width)
        return _State(mean, rule.precision, stage.temperature)

    def posterior(self, model: Model, state: _State, draws: int) -> Variational:
        return Variational.of(model, state.q, draws)


@dataclass(frozen=True, kw_only=True)
class IVON(Method):
    """Independent normal weights, at about the cost of ordinary training (Shen et al. 2024).

    Each step takes one gradient, at one draw of the weights. It updates a running estimate of the
    diagonal Hessian, which both preconditions the step and gives the weights' variances. It is
    meant for training a deep network from scratch.

    Args:
        epochs: Passes over the rows. By default 30, and more if rows are few.
        batch_size: Rows in a step.
        temperature: The weight of the prior against the data: the number of rows over the
            paper's effective sample size. By default it is chosen on held-out rows.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method="ivon")
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "ivon"
    epochs: int | None = None
    batch_size: int | None = None
    temperature: float | None = None

    def check(self) -> None:
        Training(temperature=self.temperature).check()

    def most_hidden_layers(self, rows: int) -> int | None:
        return 2 if rows < FEW_ROWS else None

    def fit(self, model: Model, run: Run) -> Variational:
        schedule = self._schedule(model, run.effort)
        learner = _Learner(run.generator)
        annealed = annealing.anneal(learner, model, schedule, run)
        posterior = learner.posterior(model, annealed.state, Variational.draws_for(model))
        return annealed.describe(posterior)

    def _schedule(self, model: Model, effort: float) -> Schedule:
        rows = len(model.data)
        if model.network.is_compiled and rows < 10_000:  # steps cost so little that more are taken
            options = Training(samples=1, **self.options())
            return replace(options.schedule(model, effort), stops_early=False, warmth=_SMALL_WARMTH)
        size = self.batch_size or _BATCH_SIZE * max(1, round((rows / 10_000) ** 0.5))
        plan = training.Plan.for_model(model, effort, self.epochs or _EPOCHS, size)
        if self.epochs is None:
            plan = replace(plan, steps=round(effort * max(_FEWEST_STEPS, plan.steps)))
        return Schedule(plan, 1, self.temperature, stops_early=False, warmth=_WARMTH)
