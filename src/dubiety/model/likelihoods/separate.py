"""Several targets, each with a mixture of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.model.distributions.mixture import ATOMS
from dubiety.model.distributions.observation import Observation
from dubiety.model.distributions.stacked import Stacked
from dubiety.model.likelihoods.base import Likelihood
from dubiety.model.likelihoods.mixture import Mixture
from dubiety.model.standardisation import Affine
from dubiety.runtime.jit import compilable


@dataclass(frozen=True, repr=False)
class Separate(Likelihood):
    """The outputs and encoded targets of the `parts` lie end to end.

    The hyperparameters are all of their log scales, and then their tails.
    """

    name = "mixture"
    has_shape_outputs = True
    parts: tuple[Mixture, ...]

    def __repr__(self) -> str:
        return "; ".join(map(repr, self.parts))

    @property
    def pure(self) -> bool:
        return False

    @property
    def is_identifiable(self) -> bool:
        return all(part.is_identifiable for part in self.parts)

    @property
    def varies(self) -> bool:
        return True

    def outputs(self, y: Tensor) -> int:
        return sum(part.width for part in self.parts)

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        if y[0].numel() != len(self.parts) or output_shape != (self.outputs(y),):
            raise self._mismatch(y, output_shape, f"{self.outputs(y)} outputs")
        return y

    def encode(self, rows: Data) -> Tensor:
        pairs = zip(self.parts, rows.y.split(1, 1), strict=True)
        return torch.cat([part.encode(replace(rows, y=y)) for part, y in pairs], 1)

    def given(self, f: Tensor, h: Tensor) -> Stacked:
        triples = zip(self.parts, self._outputs(f), self._own(h), strict=True)
        return Stacked(tuple(part.given(f, h) for part, f, h in triples))

    def deferred(
        self, f: Tensor, h: Tensor, build: Callable[[Tensor], Observation], units: Affine | None
    ) -> Stacked | None:
        def given(part: Mixture, h: Tensor, f: Tensor) -> Observation:
            return part.given(f.double(), h.double())

        parts: Any = tuple(
            part.deferred(f, h, partial(given, part, h), units)
            for part, f, h in zip(self.parts, self._outputs(f), self._own(h), strict=True)
        )
        return Stacked(parts) if all(parts) else None

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        return torch.stack([part.log_prob(*own) for part, *own in self._each(f, y, h)]).sum(0)

    def _compiled(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        if not compilable(f):
            return None
        found = [part.value_and_gradient(*own, weight) for part, *own in self._each(f, y, h)]
        values, by_f, by_h = zip(*found, strict=True)
        return torch.stack(values).sum(0), torch.cat(by_f, 2), _joined(by_h)

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        triples = zip(self.parts, self._outputs(f), self._targets(y), strict=True)
        return _joined([part.start(f, y) for part, f, y in triples])

    def log_prior(self, h: Tensor) -> Tensor:
        pairs = zip(self.parts, self._own(h), strict=True)
        return torch.stack([part.log_prior(own) for part, own in pairs]).sum(0)

    def prior_gradient(self, h: Tensor) -> Tensor:
        pairs = zip(self.parts, self._own(h), strict=True)
        return _joined([part.prior_gradient(own) for part, own in pairs])

    def noise_levels(self, h: Tensor) -> Tensor:
        return h[:, : -len(self.parts)]

    def for_warm_start(self) -> Self:
        return replace(self, parts=tuple(part.for_warm_start() for part in self.parts))

    def _each(self, f: Tensor, y: Tensor, h: Tensor) -> Iterator[Any]:
        return zip(self.parts, self._outputs(f), self._targets(y), self._own(h), strict=True)

    def _outputs(self, f: Tensor) -> tuple[Tensor, ...]:
        return f.split([part.width for part in self.parts], 2)

    def _targets(self, y: Tensor) -> tuple[Tensor, ...]:
        return y.split([ATOMS + len(part.support.atoms) for part in self.parts], 1)

    def _own(self, h: Tensor) -> list[Tensor]:
        levels = self.noise_levels(h).split([len(part.locs) for part in self.parts], 1)
        tails = h[:, -len(self.parts) :].split(1, 1)
        return [torch.cat(pair, 1) for pair in zip(levels, tails, strict=True)]


def _joined(each: Any) -> Tensor:
    """The inverse of `Separate._own`."""
    return torch.cat([*(h[:, :-1] for h in each), *(h[:, -1:] for h in each)], 1)
