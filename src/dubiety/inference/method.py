"""What every method provides, and what it is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch

from dubiety.errors import require_count
from dubiety.inference.posterior import Posterior
from dubiety.model.joint import Model
from dubiety.runtime.progress import Progress


@dataclass(frozen=True)
class Run:
    """The circumstances of one fit."""

    generator: torch.Generator
    progress: Progress
    effort: float = 1.0  # multiplies the length that a method would choose for itself


# Options that count something, under the same name in every method.
_COUNTS = {"epochs", "batch_size", "chains", "warmup", "draws", "thinning", "members"}


@dataclass(frozen=True)
class Method(ABC):
    """A recipe that turns a model into a posterior. An option left `None` is chosen for you."""

    name: ClassVar[str]
    # The estimators give a method this kind of noise: "gaussian", "heteroscedastic" or "robust".
    table_noise: ClassVar[str] = "gaussian"
    # And these hidden layers. Independent noise in the weights compounds with depth, and makes
    # intervals too wide, so the methods that have it take one layer.
    table_hidden: ClassVar[tuple[int, ...]] = (30, 30, 30)

    # Whether it may be given the random layers alone, with the fixed ones' outputs as its inputs.
    reuses_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, value in self.options().items():
            if name in _COUNTS and value is not None:
                require_count(name, value)
        self.check()

    def check(self) -> None:  # noqa: B027
        """Refuse any other option that cannot be used."""

    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def fit(self, model: Model, run: Run) -> Posterior: ...
