"""The model of a table: everything but the method."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from dubiety import fitting
from dubiety.estimators.design import Design
from dubiety.estimators.networks import dense_network
from dubiety.inference.posterior import Posterior
from dubiety.model.likelihoods import Likelihood
from dubiety.model.priors import Hierarchical, Prior
from dubiety.runtime import storage

_INDEPENDENT = 0.9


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
    options: dict[str, Any] = field(default_factory=dict)  # of `fit`, in place of the caller's

    @property
    def widths(self) -> list[int]:
        """Those of every layer."""
        design = self.design
        return [len(design.scaled.groups), *self.hidden, self.likelihood.outputs(design.encoded.y)]

    def fit(self, **options: Any) -> Posterior:
        """`fitting.fit`, on the design's rows. The result takes rows from its encoder."""
        scaled, prior = self.design.scaled, self.prior
        notes = {"inputs": scaled.note} if scaled.note else {}
        if isinstance(prior, Hierarchical):
            prior = replace(prior, groups=scaled.groups)
        network = dense_network(self.widths, self.activation, self.seed).to(self.device)
        options |= {"seed": self.seed, "progress": self.progress, "distributed": False}
        rows, share = self.design.rows, self.design.independence
        if share < _INDEPENDENT and options.get("method", "auto") == "auto":
            # Targets that repeat each other's noise would be counted twice, and that noise fitted.
            weight = torch.ones_like(scaled.x[:, 0]) if rows.weight is None else rows.weight
            rows = replace(rows, weight=share * weight)
            notes["targets"] = f"their errors are alike, so each counts {share:.2f} times"
        posterior = fitting.fit(
            network, rows, self.likelihood, prior=prior, **options | self.options
        )
        units = storage.moved(scaled.units, self.device)
        units = replace(units, targets=posterior.predictor.units.targets)
        posterior.predictor = replace(posterior.predictor, units=units)
        posterior.notes |= notes
        return posterior
