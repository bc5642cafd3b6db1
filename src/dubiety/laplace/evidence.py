"""MacKay's (1992) evidence framework: weights, prior scales and noise, improved in turn.

    log p(y | X) = log p(y | X, w) - (w.T A w + log det(I + H / A)) / 2

The first term is the data fit and the second the log Occam factor; ``A`` is the prior's precision.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import starts, training
from dubiety.laplace.fisher import is_location_scale
from dubiety.laplace.gauss_newton import measure
from dubiety.laplace.noise_level import NoiseLevel
from dubiety.laplace.scales import Scales
from dubiety.laplace.structure import Scheme
from dubiety.model.joint import Model
from dubiety.network.jacobians.kinks import Widths
from dubiety.network.jacobians.linearisation import kink_widths, rows_at_once
from dubiety.runtime.progress import Advance

# Beyond this many outputs, the noise is set from evenly spaced rows.
_MOST_OUTPUTS = 1 << 22
# Among more weights than this, no one kink matters enough to be rounded.
_MOST_ROUNDED = 200_000


class Evidence:
    """The evidence at the current `weights`, `scales` and hyperparameters `h`.

    After `train` or `polish`, call `measure`; after `update`, either `measure` or `factorise`.
    """

    resumable = ("weights", "h", "scales", "generator", "_mode", "_shift", "_power", "_trained")

    def __init__(self, model: Model, scheme: Scheme, generator: torch.Generator) -> None:
        self.model, self.scheme, self.generator = model, scheme, generator
        self.scales = Scales.of(model, scheme.blocks)
        start = replace(model, data=model.data.spread(16 if model.pretrained else 4096))
        state = starts.initial(start, 1, generator)[0]
        self.weights, self.h = state.tensor_split([model.network.size])
        self.learns = self.scales.anchor is not None or len(self.h) > 0
        self._noise: NoiseLevel | None = None
        self._mode: Tensor | None = None  # of the hyperparameters
        self._shift, self._power, self._trained = 0.0, 1.0, False

    @property
    def data_fit(self) -> float:
        """The log likelihood, in the user's units."""
        fit = self._noise.log_likelihood(self.h) if self._noise else self._log_likelihood
        return fit + self.model.log_jacobian

    @property
    def log_occam_factor(self) -> float:
        return -0.5 * (float(self._squares @ self.scales.columns) + self.precision.log_det())

    def train(self, plan: training.Plan, advance: Advance) -> None:
        """Adam on the weights; and on the noise, until there is a curvature to set it by."""
        learns_noise = len(self.h) and is_location_scale(self.model.likelihood)
        if not self._trained and self.scales.anchor is not None and not learns_noise:
            # With few rows, the starting scales would pull a deep network to zero, which is a mode.
            # Normal or Student's noise that is learned prevents that by itself.
            weak = training.prior_weight(self.model) ** 2 / 10
            self.scales = replace(self.scales, precisions=self.scales.precisions * weak)
        model, state = self._conditional(), self._state(self.weights)
        size, settings = model.network.size, (plan, self.generator, advance)
        if self._trained:
            rates = training.rates_for(model, state)
            rates[size:] = 0
            state = training.ascend(model, training.of_joint(model), state, rates, *settings)
        else:
            state, self._trained = training.warm_start(model, state, *settings), True
        self.weights = state[0, :size]

    def polish(self) -> float:
        """One Gauss-Newton step on the weights, shortened until it helps. Returns its gain."""
        model, gaussian = self._conditional(), self.precision.inverse()
        layout = model.network.layout
        before, gradient = model.log_joint(self._state(self.weights))
        gradient *= math.exp(-2 * self._power * self._shift)
        step = gaussian.solve([block.gather(layout, gradient) for block in gaussian.blocks])
        for share in (1, 1 / 4, 1 / 16, 1 / 64):
            trial = self.weights + share * gaussian.flat(layout, step)[0].to(self.weights)
            if (gain := float(model.log_joint(self._state(trial))[0] - before)) >= 0:
                self.weights = trial
                return gain
        return 0.0

    def measure(self, scheme: Scheme, advance: Advance = lambda _: None) -> None:
        """Give the network the weights, and find the residuals and the curvature there."""
        model, network = self.model, self.model.network
        network.assign(self.weights)
        if len(self.h):
            self._noise = NoiseLevel(model, *_residuals(model, self.weights))
            self._power = self._noise.power
            self._shift = 0.0 if self._mode is None else self._noise.shift_to(self.h)
            self._mode = self._noise.at(0)
            self.h = self._noise.at(self._shift)
        self.widths = self._widths(scheme)
        self._curvature, self._log_likelihood = measure(
            model, scheme, self.h, self.widths, self.generator, advance
        )
        self._squares, self._measured_at = self.scales.squares(model, self.weights), self._shift
        self.factorise()

    def factorise(self) -> None:
        scale = math.exp(2 * self._power * (self._measured_at - self._shift))
        self.precision = self._curvature.plus(self.scales.columns, scale)

    def update(self, step: float = 1.0) -> float:
        """Re-estimate the scales and the noise. Returns the largest change in a logarithm."""
        determined, before = self.precision.determined(), (self.scales.precisions, self._shift)
        self.scales = self.scales.updated(determined, self._squares, step)
        if self._noise:
            gamma = float(determined.sum())
            self._shift = self._noise.improved(self._shift, gamma, self._curvature.rank)
            self.h = self._noise.at(self._shift)
        changes = (self.scales.precisions / before[0]).log().abs()
        return max(float(changes.max()), abs(self._shift - before[1]))

    def maximise(self) -> None:
        """Set the scales and the noise, with the weights held still."""
        for _ in range(40 if self.learns else 0):
            change = self.update(2 / 3)  # a whole step can swing to and fro for ever
            self.factorise()
            if change < 5e-3:
                return

    def _widths(self, scheme: Scheme) -> Widths:
        """How far to round ReLUs. A stated prior asks for the exact Gauss-Newton posterior."""
        network = self.model.network
        is_large = sum(tensor.numel() for tensor in network.tensors.values()) > _MOST_ROUNDED
        if self.scales.anchor is None or scheme.is_output_layer or is_large:
            return []
        return kink_widths(network, self.model.data.spread(min(256, rows_at_once(network))).x)

    def _conditional(self) -> Model:
        """The model whose mode the weights seek.

        It has the noise at its own mode, and a prior that is stronger to the same effect as the
        shift. A network that sets its own noise would otherwise learn to undo the shift.
        """
        stronger = self.scales.precisions * math.exp(2 * self._power * self._shift)
        return replace(
            self.model, prior=replace(self.scales, precisions=stronger).density(self.model)
        )

    def _state(self, weights: Tensor) -> Tensor:
        return torch.cat([weights, self.h if self._mode is None else self._mode])[None]


def _residuals(model: Model, weights: Tensor) -> tuple[Data, float]:
    """Outputs and targets from all processes, and the number that each of them stands for."""
    network, ranks = model.network, model.data.ranks
    stride = math.ceil(len(model.data) * math.prod(network.output_shape) / _MOST_OUTPUTS)
    fs, ys, every = [], [], 0
    for piece in model.data.pieces():
        some, every = piece[::stride], every + piece.y.numel()
        fs.append(network.forward_all(weights[None], some.x)[0])
        ys.append(some.y.clone())
    if any(ranks.gather(any(y.shape[1] != model.data.sample.y.shape[1] for y in ys))):
        # Rows of different lengths share one noise level, so each output can count as a row.
        fs, ys = ([part.reshape(-1, 1) for part in parts] for parts in (fs, ys))
    f, y = ranks.cat(torch.cat(fs)), ranks.cat(torch.cat(ys))
    model.predictor.require_finite(f)
    weight = model.data.sample.weight  # only rows in one process's memory have weights
    return Data(f, y, weight=None if weight is None else weight[::stride]), sum(
        ranks.gather(every)
    ) / y.numel()
