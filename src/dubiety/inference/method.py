"""What every method provides, and what it is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch

from dubiety.data import Rows
from dubiety.errors import require_count
from dubiety.inference.posterior import Posterior
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Likelihood
from dubiety.runtime.progress import Progress


@dataclass(frozen=True)
class Run:
    """The circumstances of one fit."""

    generator: torch.Generator
    progress: Progress
    effort: float = 1.0  # multiplies the length that a method would choose for itself
    # The user's unseen rows, in the model's units. `fit` calibrates the result on them.
    validation: Rows | None = None


# Options that count something, under the same name in every method.
_COUNTS = {"epochs", "batch_size", "chains", "warmup", "draws", "thinning", "members"}


@dataclass(frozen=True)
class Method(ABC):
    """A recipe that turns a model into a posterior. An option left `None` is chosen for you."""

    name: ClassVar[str]
    takes_weights: ClassVar[bool] = True

    # Whether it may be given the random layers alone, with the fixed ones' outputs as its inputs.
    reuses_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, value in self.options().items():
            if name in _COUNTS and value is not None:
                require_count(name, value)
        self.check()

    def check(self) -> None:  # noqa: B027
        """Refuse any other option that cannot be used."""

    def takes(self, likelihood: Likelihood) -> bool:
        """Whether it can fit this `likelihood`. If not, the estimators give it normal noise."""
        return True

    def most_hidden_layers(self, rows: int) -> int | None:
        """The depth that it can fit to so many `rows`, if that is limited."""
        return None

    def passes_once(self, model: Model) -> bool:
        """Whether it reads the rows only once, so that nothing is gained by storing features."""
        return False

    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def fit(self, model: Model, run: Run) -> Posterior: ...
