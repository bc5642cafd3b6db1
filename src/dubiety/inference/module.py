"""A posterior's predictions as a plain module."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import require_level
from dubiety.inference.calibration import Calibration
from dubiety.model.distributions import traceable
from dubiety.model.distributions.from_torch import FromTorch, unchecked
from dubiety.model.distributions.observation import Choices, Numeric, Observation
from dubiety.model.likelihoods import Bernoulli
from dubiety.model.predictor import Predictor
from dubiety.runtime.held import Held
from dubiety.runtime.portable import portably


class Components(nn.Module, ABC):
    """The mixture that a posterior predicts, with no use of the posterior itself."""

    @abstractmethod
    def forward(self, x: Inputs, predictor: Predictor) -> Observation:
        """For inputs that are ready for the network. The `predictor` has no network."""


class Draws(Components):
    """Mixes the `outputs` ``(S, N, O)`` of a module, with hyperparameters `h` ``(S, H)``."""

    h: Tensor

    def __init__(self, outputs: nn.Module, h: Tensor, calibration: Calibration) -> None:
        super().__init__()
        self.outputs, self.calibration = outputs, calibration
        self.register_buffer("h", h.detach().clone(memory_format=torch.contiguous_format))

    def forward(self, x: Inputs, predictor: Predictor) -> Observation:
        f = self.calibration.outputs(self.outputs(x))
        with portably():
            return predictor.given(f, self.h)


class PredictiveModule(nn.Module):
    """What `Posterior.to_module` returns.

    Attributes:
        level: The probability within `lower` and `upper`; `None` leaves them out.
        through: A change to the components, as for `Predictive.through`.
    """

    def __init__(
        self, components: Components, predictor: Predictor, level: float | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        if level is not None:
            require_level(level)
        example = predictor.network.example
        self.components, self.level = components, level
        self.through: Callable[[Any], Observation] | None = None
        self.predictor = Held(replace(predictor, network=None))  # type: ignore[arg-type]
        self.example = Held(data.take(example, slice(0)))  # for its types and its device
        self.binary = isinstance(predictor.likelihood, Bernoulli)
        self.dtype = dtype
        self.tables = Held(traceable.tables(components(example, self.predictor.value)))
        self.eval()

    def forward(self, x: Inputs, exposure: Tensor | None = None) -> dict[str, Tensor]:
        predictor = self.predictor.value
        with portably():
            x = data.cast(predictor.units.inward(x), self.example.value)
        family = self.components(x, predictor)
        # A sequence may be of another length than in the fit.
        shape = predictor.target_shape if len(predictor.target_shape) != 1 else (-1,)
        with portably(), unchecked():
            if torch.compiler.is_exporting():
                family = traceable.traceable(family, iter(self.tables.value))
            if exposure is not None:
                family = family.exposed(exposure.double().reshape(-1, 1))
            if self.through:
                family = self.through(family)
            found = self._classes(family) if isinstance(family, Choices) else self._numbers(family)
        return {
            name: value.reshape(data.count(x), *shape, *value.shape[2:]).to(self.dtype)
            for name, value in found.items()
        }

    def _classes(self, family: Choices) -> dict[str, Tensor]:
        probs = family.pooled_probs()
        return {
            "probs": probs[..., 1] if self.binary else probs,
            "entropy": family.entropy(),
            "mutual_information": family.mutual_information(),
        }

    def _numbers(self, family: Observation) -> dict[str, Tensor]:
        assert isinstance(family, Numeric)
        mean, epistemic, aleatoric = family.moments()
        found = {
            "mean": mean,
            "std": (epistemic + aleatoric).sqrt(),
            "epistemic_std": epistemic.sqrt(),
            "aleatoric_std": aleatoric.sqrt(),
        }
        # The quantiles of a torch distribution come from random draws.
        if self.level is not None and not isinstance(family, FromTorch):
            levels = [(1 - self.level) / 2, (1 + self.level) / 2]
            found["lower"], found["upper"] = family.quantiles(levels)
        return found
