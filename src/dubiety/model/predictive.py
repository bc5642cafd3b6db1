"""The predictive distribution: for each row, a mixture over the posterior's draws."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.data import as_tensor, checked, column_names
from dubiety.data.inputs import as_written
from dubiety.errors import InputError, NumericalError, UndefinedError, require_count, require_level
from dubiety.model.distributions.observation import Choices, Numeric, Observation
from dubiety.model.likelihoods.base import require_whole
from dubiety.runtime import budget
from dubiety.runtime.devices import without_autocast


@dataclass(frozen=True)
class Blocks:
    """A mixture's components, made one block of rows at a time."""

    make: Callable[[slice], Observation]
    rows: int
    bytes_per_row: int
    most_rows: int  # that `make` can take at once


class Predictive:
    """What a posterior says about new rows. Results are tensors, rows first, shaped as targets.

    For numbers: `mean`, `std`, `epistemic_std`, `aleatoric_std`, `interval`, `quantile` and
    `cdf`. For classes: `probs`, `entropy` and `mutual_information`. For both: `log_prob` and
    `sample`. If the components are too large to keep, each result computes them afresh.
    """

    def __init__(
        self,
        blocks: Blocks,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        binary: bool = False,
        classes: Sequence[Any] | None = None,
    ) -> None:
        self.shape = (blocks.rows, *shape)
        self.dtype = dtype
        self.binary = binary  # `probs` is then the probability of a 1 alone
        self._home: torch.device | None = None  # where results go, if not where they are made
        self.classes = classes  # labels, which `log_prob` then takes in place of numbers
        self.names: list[str] | None = None  # of the targets, by which a frame of them is read
        size = min(blocks.most_rows, budget.BLOCK_BYTES // blocks.bytes_per_row)
        self._spans = list(budget.spans(blocks.rows, size))
        keep = blocks.rows * blocks.bytes_per_row <= budget.CACHE_BYTES
        self._kept = [blocks.make(span) for span in (self._spans if keep else self._spans[:1])]
        self._make = None if keep else blocks.make

    @classmethod
    @without_autocast()
    def joined(cls, parts: Sequence["Predictive"]) -> "Predictive":
        """The rows of `parts`, in turn. They may come from different models of the same targets."""
        whole = parts[0]._bare()
        whole._kept, whole._spans, whole._make, rows = [], [], None, 0
        for part in parts:
            for family, span in part._components():
                whole._kept.append(family)
                whole._spans.append(slice(rows + span.start, rows + span.stop))
            rows += len(part)
        whole.shape = (rows, *whole.shape[1:])
        return whole

    def through(self, change: Callable[[Any], Observation]) -> "Predictive":
        """This prediction, with `change` applied to its components."""
        return self._changed(lambda family, _: change(family.plain))

    def exposed(self, exposure: Tensor) -> "Predictive":
        """This prediction for one unit of exposure, at each row's own `exposure` ``(N,)``."""
        column = exposure.to(self._device, torch.float64)[:, None]
        return self._changed(lambda family, rows: family.exposed(column[rows]))

    def _changed(self, change: Callable[[Observation, slice], Observation]) -> "Predictive":
        changed, make = self._bare(), self._make
        changed._kept = [change(*pair) for pair in zip(self._kept, self._spans, strict=False)]
        changed._make = (lambda rows: change(make(rows), rows)) if make else None
        return changed

    def to(self, device: torch.device | str) -> "Predictive":
        """This prediction, with its results on `device`."""
        moved = self._bare()
        moved._home = torch.device(device)
        return moved

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"Predictive({'classes' if self.is_classification else 'numbers'}, shape={self.shape})"
        )

    @property
    def is_classification(self) -> bool:
        return isinstance(self._kept[0], Choices)

    @property
    def is_nonnegative(self) -> bool:
        """Whether a target below zero is impossible."""
        return isinstance(first := self._kept[0], Numeric) and first.is_nonnegative

    @cached_property
    def mean(self) -> Tensor:
        return self._from_moments("mean", lambda m: m[0].clone())

    @cached_property
    def std(self) -> Tensor:
        """The standard deviation of a new observation: its square is the sum of the two below."""
        return self._from_moments("std", lambda m: (m[1] + m[2]).sqrt())

    @cached_property
    def epistemic_std(self) -> Tensor:
        """Doubt about the function, which more data would reduce."""
        return self._from_moments("epistemic_std", lambda m: m[1].sqrt())

    @cached_property
    def aleatoric_std(self) -> Tensor:
        """Noise in the observations, which more data would not reduce."""
        return self._from_moments("aleatoric_std", lambda m: m[2].sqrt())

    def quantile(self, q: Any) -> Tensor:
        """The mixture's quantile. For a sequence of levels, they make a new first axis."""
        levels = as_tensor(q, "q")
        flat = levels.flatten().tolist()
        if not (flat and all(0 < level < 1 for level in flat)):
            raise InputError(f"Quantile levels must lie strictly between 0 and 1; got {q}.")
        found = self.map("quantile", lambda f, _: f.quantiles(flat), classes=False, axis=1)
        return found.to(self.dtype).reshape(*levels.shape, *self.shape)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval, as (lower, upper), that holds a new observation with `level`."""
        require_level(level)
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    def cdf(self, y: Any) -> Tensor:
        """The probability of an observation at or below `y`: targets, or one threshold."""
        values = as_tensor(self.by_name(y), "y")
        targets = self._targets(values.expand(self.shape) if values.ndim == 0 else values)
        return self._numeric("cdf", lambda family, rows: family.pooled_cdf(targets[rows]))

    def crps(self, y: Any) -> Tensor:
        """The continuous ranked probability score of each target (Gneiting and Raftery 2007)."""
        targets = self._targets(y)
        return self._numeric("crps", lambda family, rows: family.crps(targets[rows]))

    @cached_property
    def probs(self) -> Tensor:
        """Class probabilities ``(N, ..., classes)``; for a Bernoulli likelihood, those of a 1."""
        found = self.map("probs", lambda f, _: f.pooled_probs(), classes=True)
        found = found.reshape(*self.shape, -1).to(self.dtype)
        return found[..., 1] if self.binary else found

    @cached_property
    def entropy(self) -> Tensor:
        """Total uncertainty, in nats."""
        found = self.map("entropy", lambda f, _: f.entropy(), classes=True)
        return found.reshape(self.shape).to(self.dtype)

    @cached_property
    def mutual_information(self) -> Tensor:
        """The part of the entropy that is doubt about the function."""
        found = self.map("mutual_information", lambda f, _: f.mutual_information(), classes=True)
        return found.reshape(self.shape).to(self.dtype)

    def log_prob(self, y: Any) -> Tensor:
        """The log density or log probability ``(N,)`` of each row's targets."""
        targets = self._targets(y)
        found = self.map("log_prob", lambda f, rows: f.pooled_log_prob(targets[rows]))
        return found.to(self.dtype)

    def sample(self, n: int, *, seed: int = 0) -> Tensor:
        """`n` new observations for each row, ``(n, N, ...)``. Rows are drawn independently."""
        require_count("n", n)
        require_count("seed", seed, 0)
        budget.require(8 * n * self.shape[0] * self._width, f"{n:,} samples", "Ask for fewer.")
        found = self.map("sample", lambda f, rows: f.sample(n, [seed, rows.start]), axis=1)
        dtype = torch.long if self.is_classification else self.dtype
        return found.reshape(n, *self.shape).to(self._home or self._device, dtype)

    def by_name(self, y: Any) -> Any:
        """`y` with its columns in the fit's order, if both have names."""
        if not (self.names and (given := column_names(y))) or len(given) == len(self.names) == 1:
            return y
        if absent := [repr(name) for name in self.names if name not in given]:
            raise InputError(f"y lacks targets that the fit had: {', '.join(absent)}.")
        return y[self.names]

    def targets(self, y: Any) -> Tensor:
        """`y` as checked numbers ``(N, T)`` in float64. Nothing broadcasts."""
        return self._targets(y).to(self._home)

    def _targets(self, y: Any) -> Tensor:
        if self.classes is not None:
            numbers = {label: number for number, label in enumerate(self.classes)}
            labels = as_labels(y)
            if unknown := [label for label in labels if label not in numbers]:
                raise InputError(f"y holds the class {unknown[0]!r}, which the fit did not see.")
            y = [numbers[label] for label in labels]
        values = checked(self.by_name(y), "y")
        if len(values) != len(self) or [n for n in values.shape if n != 1] != [
            n for n in self.shape if n != 1
        ]:
            raise InputError(f"y has shape {tuple(values.shape)}, but the prediction {self.shape}.")
        if isinstance(first := self._kept[0], Choices):
            classes = first.log_probs.shape[-1]
            require_whole(
                values, f"class numbers from 0 to {classes - 1}", classes, len(self.shape) > 1
            )
        values = as_written(values) if self.dtype == torch.float64 else values
        return values.reshape(len(self), -1).to(self._device, torch.float64)

    @property
    def _width(self) -> int:
        return int(np.prod(self.shape[1:]))

    @property
    def _device(self) -> torch.device:
        return self._kept[0].device

    def _bare(self) -> "Predictive":
        """A copy without cached results."""
        bare = copy.copy(self)
        for name in _CACHED.intersection(vars(self)):
            delattr(bare, name)
        return bare

    def _components(self) -> Iterator[tuple[Observation, slice]]:
        for i, span in enumerate(self._spans):
            yield self._make(span) if self._make and i else self._kept[i], span

    @cached_property
    def _moments(self) -> tuple[Tensor, ...]:
        """The mean and the two variances, from one pass over the blocks."""
        found = self.map("The mean or variance", lambda family, _: family.moments(), axis=1)
        return found.view(3, *self.shape).unbind()

    def _from_moments(self, name: str, function: Callable[[Any], Tensor]) -> Tensor:
        self._require_kind(name, classes=False)
        return function(self._moments).to(self.dtype)

    def _require_kind(self, name: str, classes: bool | None) -> None:
        if classes not in (None, self.is_classification):
            kind, other = ("numbers", "mean and std") if classes else ("classes", "probs")
            raise UndefinedError(f"A prediction of {kind} has no {name}; it has {other}.")

    def _numeric(self, name: str, function: Callable[[Numeric, slice], Tensor]) -> Tensor:
        return self.map(name, function, classes=False).reshape(self.shape).to(self.dtype)

    @without_autocast()
    def map(
        self,
        name: str,
        function: Callable[[Any, slice], Tensor],
        classes: bool | None = None,
        axis: int = 0,
    ) -> Tensor:
        """Join ``function(components, rows)``, whose `axis` is the rows. `name` is for messages."""
        self._require_kind(name, classes)
        parts = (function(family, span) for family, span in self._components())
        result = next(parts)
        if len(self._spans) > 1:
            # Filled in place: many small results, left among the temporaries, fragment the heap.
            first, shape = result, list(result.shape)
            shape[axis] = len(self)
            result = first.new_empty(shape)
            for span, part in zip(self._spans, chain([first], parts), strict=True):
                result.narrow(axis, span.start, span.stop - span.start).copy_(part)
        result = result.contiguous()
        if math.isnan(result.sum().item()) and result.isnan().any():  # the sum is quicker
            raise NumericalError(
                f"{name} overflowed: some rows lie too far from the training data."
            )
        return result if self._home is None else result.to(self._home)


_CACHED = {name for name, member in vars(Predictive).items() if isinstance(member, cached_property)}


def as_labels(y: Any) -> list[Any]:
    """Class labels as a flat list of Python values."""
    return list(np.asarray(y).reshape(-1).tolist())
