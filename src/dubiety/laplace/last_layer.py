"""Last-layer Laplace as a plain module: its Jacobian is the layer's input, so no backward pass."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.inference.module import Components
from dubiety.laplace.outputs import Outputs, Points, integrate, normal_points
from dubiety.model.distributions.observation import Observation
from dubiety.model.predictor import Predictor
from dubiety.network.jacobians.layers import Watcher, WeightBlock
from dubiety.network.jacobians.linearisation import Linearisation
from dubiety.network.reference import Reference
from dubiety.network.standalone import Standalone
from dubiety.runtime.held import Held
from dubiety.runtime.portable import portably

if TYPE_CHECKING:
    from dubiety.laplace.posterior import Linearised


class LastLayer(Components):
    """The components of a `posterior` whose random weights are those of the output layer."""

    def __init__(self, posterior: "Linearised") -> None:
        super().__init__()
        predictor, calibration = posterior.predictor, posterior.calibration
        h = calibration.hyperparameters(predictor.likelihood, posterior.hyperparameters[None])
        self.network = Standalone(predictor.network)
        self.held = Held((posterior.gaussian, h))
        self.calibration, self.dtype = calibration, predictor.network.dtype
        self.by_layer, self.few_outputs = posterior.by_layer, posterior.few_outputs
        self.draws, self.smoothing = posterior.draws, posterior.smoothing
        used: dict[tuple[int, int], Tensor] = {}

        def noted(count: int, width: int) -> Tensor:
            return used.setdefault((count, width), normal_points(count, width))

        self._components(predictor.network.example, predictor, noted)
        self.points = Held(used)

    def forward(self, x: Inputs, predictor: Predictor) -> Observation:
        points = self.points.value
        return self._components(x, predictor, lambda count, width: points[count, width])

    def _components(self, x: Inputs, predictor: Predictor, points: Points) -> Observation:
        gaussian, h = self.held.value
        linear = _Forward(self.network.reference(), gaussian.blocks[0], x, self.dtype)
        with portably():
            spread = gaussian.output_spread(linear, self.by_layer, self.few_outputs)
            outputs = Outputs(linear.output, spread, None, points).corrected(self.calibration)
            return integrate(predictor, outputs, h, self.draws, self.smoothing)


class _Forward(Linearisation):
    """A linearisation in the output layer, which a forward pass gives."""

    def __init__(
        self, reference: Reference, block: WeightBlock, x: Inputs, dtype: torch.dtype
    ) -> None:
        name, self._rows = block.names[0], data.count(x)
        with Watcher({name: reference.parameters[name]}) as watcher:
            self.output = self._graph = reference.call(x).reshape(self._rows, -1).to(dtype)
        self.calls, self._smooth = watcher.calls, torch.is_grad_enabled()
