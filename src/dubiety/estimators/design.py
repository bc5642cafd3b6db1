"""One way to present a table to a dense network, and the fit under it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.estimators.recipe import Recipe
from dubiety.inference.samples import Samples
from dubiety.model.priors import Hierarchical, Prior
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.model.standardisation import Affine, Units
from dubiety.network import Layout
from dubiety.runtime import storage
from dubiety.tables.encode import Encoder
from dubiety.tables.knots import Knotted

# The prior variance of a knot's weights, as a share of that of its column's own.
_KNOT_VARIANCE = 0.03
# Added to the correlations' eigenvalues, so that whitening magnifies nothing more than tenfold.
_RIDGE = 0.01


@dataclass(frozen=True)
class Design:
    """The inputs, the activation, and whether the prior sees the numbers decorrelated."""

    name: str
    encoder: Encoder
    activation: str
    whitened: bool

    def fit(self, recipe: Recipe, x: np.ndarray, y: np.ndarray, **options: Any) -> Samples:
        """`fitting.fit` in this design's coordinates. The result takes rows from `encoder`."""
        inputs, groups = self._standardising(torch.from_numpy(x))
        inner = (torch.from_numpy(x) - inputs.shift.float()).div_(inputs.scale.float())
        numbers = list(self.encoder.numbers.values()) if self.whitened else []
        whitener = _whitener(inner[:, numbers])
        inner[:, numbers] = inner[:, numbers] @ whitener
        values, targets = torch.tensor(y), None
        if recipe.likelihood.outputs_are_means:
            targets = Affine.standardising(values, centre=True)
            values = targets.inward(values)
        posterior = replace(recipe, prior=_SharedScales(groups)).fit(Data(inner, values), **options)
        assert isinstance(posterior, Samples)
        first = next(iter(posterior.predictor.network.layout))
        weights = posterior.states[..., first.span].unflatten(-1, first.shape)
        weights[..., numbers] = weights[..., numbers] @ whitener.T.to(weights)
        units = storage.moved(Units(inputs, targets), weights.device)
        posterior.predictor = replace(posterior.predictor, units=units)
        return posterior

    def _standardising(self, x: Tensor) -> tuple[Affine, Tensor]:
        """The inputs' units, and for each input the first of those whose prior scale it shares."""
        usual = Affine.standardising(x[:: 1 + x.numel() // 2**22], centre=True)
        groups, knots = torch.arange(x.shape[1]), torch.zeros(x.shape[1], dtype=torch.bool)
        for column, own in zip(self.encoder.columns, self.encoder.spans.values(), strict=True):
            for span in column.spans if isinstance(column, Knotted) else ():
                groups[own][span], knots[own][span] = own.start + span.start, True
        # Priors and step sizes fall with the number of inputs, of which the knots are not to count.
        # Nor are they centred: the kernel skips zeros.
        gain = math.sqrt(len(knots) / int((~knots).sum()))
        scale = usual.scale.masked_fill(knots, _KNOT_VARIANCE**-0.5) / gain
        return Affine(usual.shift.masked_fill(knots, 0), scale), groups


@dataclass(frozen=True, eq=False, repr=False)
class _SharedScales(Prior):
    """`Hierarchical`, where each input takes the scale of the input that `groups` names."""

    groups: Tensor

    def bind(self, layout: Layout, like: Tensor) -> GroupDensity:
        usual = Hierarchical().bind(layout, like)
        merged = torch.arange(len(usual.variance))
        merged[: len(self.groups)] = self.groups
        kept, group = merged.to(usual.group)[usual.group].unique(return_inverse=True)
        return GroupDensity(group, usual.variance[kept], usual.shape)

    def __repr__(self) -> str:
        return repr(Hierarchical())


def _whitener(numbers: Tensor) -> Tensor:
    """The symmetric matrix that decorrelates centred columns, which changes each the least."""
    moments = (numbers.T @ numbers).double()
    sizes = moments.diagonal().clamp(min=1e-30).sqrt()
    values, vectors = torch.linalg.eigh(moments / sizes / sizes[:, None])
    return (vectors * ((1 + _RIDGE) / (values.clamp(min=0) + _RIDGE)).sqrt() @ vectors.T).float()
