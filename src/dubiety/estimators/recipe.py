"""The model of a table: everything but the method."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from dubiety import fitting
from dubiety.estimators.design import Design
from dubiety.estimators.networks import dense_network
from dubiety.inference.posterior import Posterior
from dubiety.model.likelihoods import Likelihood
from dubiety.model.priors import Hierarchical, Prior
from dubiety.runtime import storage


@dataclass(frozen=True)
class Recipe:
    """How the columns are read, the network and its probability model, and where it runs."""

    design: Design
    likelihood: Likelihood
    prior: Prior
    device: torch.device
    seed: int
    progress: bool | None
    hidden: tuple[int, ...]
    activation: str = "relu"

    @property
    def widths(self) -> list[int]:
        """Those of every layer."""
        design = self.design
        return [len(design.scaled.groups), *self.hidden, self.likelihood.outputs(design.encoded.y)]

    def fit(self, **options: Any) -> Posterior:
        """`fitting.fit`, on the design's rows. The result takes rows from its encoder."""
        scaled, prior = self.design.scaled, self.prior
        if isinstance(prior, Hierarchical):
            prior = replace(prior, groups=scaled.groups)
        network = dense_network(self.widths, self.activation, self.seed).to(self.device)
        options |= {"seed": self.seed, "progress": self.progress, "distributed": False}
        posterior = fitting.fit(network, self.design.rows, self.likelihood, prior=prior, **options)
        units = storage.moved(scaled.units, self.device)
        units = replace(units, targets=posterior.predictor.units.targets)
        posterior.predictor = replace(posterior.predictor, units=units)
        posterior.notes |= {"inputs": scaled.note} if scaled.note else {}
        return posterior
