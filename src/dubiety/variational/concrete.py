"""Dropout on the input columns of weight matrices, with learned rates (Gal et al. 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.inference import starts, training
from dubiety.model.joint import Model
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.network import Layout
from dubiety.variational.posterior import Parametric
from dubiety.variational.schedule import Stage, magnitudes, rates_for

# The concrete distribution's temperature.
_SOFTNESS = 0.1
# The logits of the rates lie between these. They start lower for trained weights, which have not
# learned to bear dropout.
_LEAST, _MOST = -12.0, 0.0
_FIRST, _FIRST_IF_TRAINED = -4.0, -8.0
_LOGIT_RATE = 0.04
# Over all the draws of a prediction, at least about so many columns are dropped. At lower rates
# none might be, and the prediction would show no doubt at all.
_FEWEST_DROPPED = 8
# Far from the data only a few hidden units are on. So in a new network each is dropped about twice,
# up to so many drops in a layer.
_DROPS_EACH, _DROPS_IN_LAYER = 2, 64


class Columns:
    """The input columns of every matrix, numbered in a row. A convolution's are its channels."""

    def __init__(self, layout: Layout, like: Tensor) -> None:
        self.matrices = [slot for slot in layout if len(slot.shape) > 1]
        if not self.matrices:
            raise InputError("dropout needs dropout in the network, or a random weight matrix.")
        widths = [slot.shape[1] for slot in self.matrices]
        self.widths, self.sections = like.new_tensor(widths), widths
        self.owner = torch.repeat_interleave(self.widths.long())  # each column's matrix

    def views(self, states: Tensor) -> list[Tensor]:
        """Each matrix of `states`, as ``(S, units, columns, positions)``."""
        return [states[:, m.span].view(len(states), *m.shape[:2], -1) for m in self.matrices]

    def scale(self, states: Tensor, factors: Tensor) -> Tensor:
        """Multiply the columns of `states` in place by `factors` ``(S, columns)``."""
        for matrix, part in zip(self.views(states), factors.split(self.sections, 1), strict=True):
            matrix.mul_(part[:, None, :, None])
        return states

    def sums(self, states: Tensor) -> Tensor:
        """The total ``(S, columns)`` of each column."""
        return torch.cat([matrix.sum((1, 3)) for matrix in self.views(states)], 1)

    def uniform(self, n: int, generator: torch.Generator) -> Tensor:
        return self.widths.new_empty(n, len(self.owner)).uniform_(generator=generator)

    def draw(self, weights: Tensor, rates: Tensor, n: int, generator: torch.Generator) -> Tensor:
        """`n` copies of `weights`, with columns dropped and the rest scaled to keep the mean."""
        rate = rates[self.owner]
        return self.scale(weights.repeat(n, 1), (self.uniform(n, generator) >= rate) / (1 - rate))


@dataclass(eq=False, repr=False, kw_only=True)
class ColumnDropout(Parametric):
    """`weights` ``(D,)`` whose input columns are dropped, with one of `rates` for each matrix."""

    weights: Tensor
    rates: dict[str, float]

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        rates = self.weights.new_tensor(list(self.rates.values()))
        columns = Columns(self.predictor.network.layout, self.weights)
        return columns.draw(self.weights, rates, n, generator)


@dataclass(frozen=True)
class Bound:
    """The gradient of ``E[log p(y, w)] + sum_columns log(rate / (1 - rate)) / 2``.

    A position is a state, then each matrix's logit. Masks are relaxed to the concrete distribution.
    The second term is the entropy of a normal with a mask's variance. The Bernoulli entropy of the
    paper vanishes with the rate, and lets every rate fall to zero when training converges.
    """

    columns: Columns
    draws: int
    generator: torch.Generator
    least: Tensor | float = _LEAST  # for each matrix

    def gradient(self, model: Model, position: Tensor, batch: Data) -> Tensor:
        columns = self.columns
        state, logits = position.tensor_split([-len(columns.matrices)])
        logit = logits.clamp_(min=self.least).clamp_(max=_MOST)[columns.owner]
        gap = columns.uniform(self.draws, self.generator).logit_(1e-7).sub_(logit)
        kept = gap.div_(_SOFTNESS).clamp_(-30, 30).sigmoid_()
        factors = kept * logit.exp().add_(1)  # divided by 1 - rate
        states = columns.scale(state.repeat(self.draws, 1), factors)
        pull = model.gradient(states, batch)
        by_log_factor = columns.sums(states.mul_(pull))
        by_logit = by_log_factor.mul_(kept.sub_(1).div_(_SOFTNESS).add_(logit.sigmoid())).mean(0)
        by_logits = torch.stack([part.sum() for part in by_logit.split(columns.sections)])
        by_logits.add_(columns.widths, alpha=0.5)
        return torch.cat([columns.scale(pull, factors).mean(0), by_logits])


class Ascent:
    """Climbs the `Bound`, for rates that are to be predicted from so many `draws`."""

    def __init__(self, model: Model, samples: int, draws: int, generator: torch.Generator) -> None:
        self._first = starts.initial(model, 1, generator)[0]
        columns = Columns(model.network.layout, self._first)
        drops = torch.full_like(columns.widths, _FEWEST_DROPPED / len(columns.owner))
        if not model.pretrained:
            drops[1:] = (_DROPS_IN_LAYER / columns.widths[1:]).clamp(float(drops[0]), _DROPS_EACH)
        least = (drops / draws).log().clamp(_LEAST, -3.0)
        self._bound = Bound(columns, samples, generator, least)

    def start(self, model: Model) -> Tensor:
        logit = _FIRST_IF_TRAINED if model.pretrained else _FIRST
        return torch.cat([self._first, torch.full_like(self._bound.columns.widths, logit)])

    def train(self, position: Tensor, stage: Stage) -> Tensor:
        model, width = stage.model, len(self._first)
        objective = stage.tempered(
            training.optimisable(model, varying_noise=not stage.is_warm_start)
        )
        rates = torch.full_like(position, _LOGIT_RATE)
        rates[:width] = rates_for(model, self._first)

        # Decay towards zero would switch every unit off far from the data, and masks would then
        # show no doubt there. So the automatic prior is centred on the random start, scaled to
        # the prior's size (Pearce et al. 2020).
        anchor, size = torch.zeros_like(position)[None], model.network.size
        if isinstance(model.prior, GroupDensity) and not model.pretrained:
            unit = (self._first / magnitudes(model, self._first))[:size]
            anchor[0, :size] = unit * model.prior.variance[model.prior.group].rsqrt()

        def gradient(positions: Tensor, batch: Data, _: int) -> Tensor:
            return anchor + self._bound.gradient(objective, positions[0], batch)

        return stage.ascend(gradient, position, rates, width)

    def posterior(self, model: Model, position: Tensor, draws: int) -> ColumnDropout:
        weights, h, logits = position.tensor_split([model.network.size, len(self._first)])
        names = [slot.name for slot in self._bound.columns.matrices]
        rates = logits.clamp(min=self._bound.least).clamp(max=_MOST).sigmoid().tolist()
        return ColumnDropout(
            predictor=model.predictor,
            weights=weights,
            rates=dict(zip(names, rates, strict=True)),
            levels=h.repeat(draws, 1),
        )
