"""The model of a table: everything but the method."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dubiety import fitting
from dubiety.data import Data
from dubiety.estimators.networks import HIDDEN, dense_network
from dubiety.inference.posterior import Posterior
from dubiety.model.likelihoods import Likelihood
from dubiety.model.priors import Prior
from dubiety.tables.encode import Encoder


@dataclass(frozen=True)
class Recipe:
    """How the columns are read, the network and its probability model, and where it runs."""

    encoder: Encoder
    likelihood: Likelihood
    prior: Prior
    device: torch.device
    seed: int
    progress: bool | None
    hidden: tuple[int, ...] = HIDDEN
    activation: str = "relu"

    def widths(self, rows: Data) -> list[int]:
        """Those of every layer, for such `rows`."""
        return [self.encoder.width, *self.hidden, self.likelihood.outputs(rows.y)]

    def network(self, rows: Data) -> nn.Module:
        return dense_network(self.widths(rows), self.activation, self.seed).to(self.device)

    def fit(self, rows: Data, **options: Any) -> Posterior:
        """`fitting.fit`, on `rows` from the encoder."""
        options |= {"seed": self.seed, "progress": self.progress, "distributed": False}
        return fitting.fit(self.network(rows), rows, self.likelihood, prior=self.prior, **options)
