"""A Gaussian over the weights, which predicts through the network linearised at its mean."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import UndefinedError
from dubiety.inference.module import Components
from dubiety.inference.posterior import Posterior
from dubiety.laplace.gaussian import BlockGaussian, WeightGaussian
from dubiety.laplace.last_layer import LastLayer
from dubiety.laplace.noise_level import is_plain
from dubiety.laplace.outputs import Outputs, integrate
from dubiety.model.distributions.observation import Observation
from dubiety.model.predictive import Blocks
from dubiety.network.jacobians.linearisation import Linearisation, rows_at_once, tangents
from dubiety.runtime import budget, randomness

# Up to this many outputs, each gets a backward pass, and a row's outputs a whole covariance.
FEW_OUTPUTS = 32
# Beyond that, hidden layers act through draws of their weights, which are kept.
_DRAWS, _FEWEST_DRAWS, _DRAW_BYTES = 128, 8, 512 << 20


@dataclass(eq=False, repr=False, kw_only=True)
class Linearised(Posterior):
    """``f(x, w) = f(x, mode) + J(x) (w - mode)``, with ``w - mode`` drawn from `gaussian`.

    The network holds the mode, and `hyperparameters` are the likelihood's. Where the outputs
    cannot be integrated out exactly, a prediction mixes `draws` of them.
    """

    gaussian: WeightGaussian
    hyperparameters: Tensor
    draws: int
    # Whether outputs are always drawn as the weights that make them are, and not from a row's
    # covariance or variances. They then share what they should, however many they are.
    by_layer: bool
    widths: list[Tensor | None]  # by which ReLUs are rounded in the Jacobian
    smoothing: float = 0.1  # see `integrate`
    few_outputs: int = FEW_OUTPUTS
    hidden_draws: tuple[int, int, int] = (_DRAWS, _FEWEST_DRAWS, _DRAW_BYTES)

    @property
    def data_fit(self) -> float:
        """``log p(y | X, mode)``: the first term of `log_evidence`."""
        return float(self._result("data_fit"))

    @property
    def log_occam_factor(self) -> float:
        """The second term: the log of the share of the prior that the data leave standing."""
        return float(self._result("log_occam_factor"))

    @property
    def effective_parameters(self) -> float:
        """How many directions in weight space the data determine."""
        return float(self._result("effective_parameters"))

    @property
    def prior_std(self) -> dict[str, Tensor]:
        """Each parameter's prior scale, in the model's units; it broadcasts to the parameter."""
        return dict(self._result("prior_std"))

    @property
    def relevance(self) -> Tensor:
        """How much the outputs move across each input's spread, as a share of the most."""
        return torch.as_tensor(self._result("relevance"))

    def covariance(self, x: Any) -> Tensor:
        """The joint covariance of `sample_functions` at the rows of `x`.

        Its shape is that of one function's values, twice: ``(N, N)`` for a scalar target.
        """
        predictor, inputs = self.predictor.adapted_to(x)
        network, gaussian, rows = predictor.network, self.gaussian, data.count(inputs)
        outputs, targets = math.prod(network.output_shape), math.prod(predictor.target_shape)
        width = targets if predictor.likelihood.outputs_are_means else outputs
        what = f"The covariance of {rows * width:,} outputs"
        budget.require(16 * rows**2 * width * outputs, what, "Ask for fewer rows.")
        columns = []
        # A row's outputs are split only if it goes alone, which keeps the columns in order.
        at_once = rows_at_once(network, 4 * width * network.size)
        step = width if at_once > 1 else rows_at_once(network, 4 * network.size)
        for span in budget.spans(rows, at_once):
            linear = Linearisation(network, gaussian.blocks, data.take(inputs, span), self.widths)
            for some in budget.spans(width, step):
                jacobians = linear.jacobians(gaussian.blocks, linear.axes(some))
                solved = gaussian.solve([j.transpose(0, 1).flatten(0, 1) for j in jacobians])
                changes = gaussian.named(network.layout, solved)
                columns.append(self._tangents(inputs, changes)[..., :width])
        result = torch.cat(columns).reshape(rows, width, rows, width)
        result = result * (self.calibration.spread / self.calibration.temperature) ** 2
        if scaling := predictor.units.targets:
            result = result * scaling.scale[:, None, None] * scaling.scale
        predictor.require_finite(result)
        shape = (rows, *(predictor.target_shape if width == targets else network.output_shape))
        return ((result + result.permute(2, 3, 0, 1)) / 2).to(network.dtype).reshape(shape * 2)

    def _blocks(self, x: Inputs) -> Blocks:
        predictor, rows, at_once = self.predictor, data.count(x), self._rows_at_once()
        h = self.calibration.hyperparameters(predictor.likelihood, self.hyperparameters[None])
        page: list[tuple[int, Outputs]] = []

        def make(span: slice) -> Observation:
            # The network takes more rows at once than a mixture of many outputs does.
            start, found = page[0] if page else (rows, None)
            if found is None or span.start < start or span.stop > start + len(found.mean):
                start, stop = span.start, span.start + at_once
                found = self._outputs(data.take(x, slice(start, stop))).corrected(self.calibration)
                page[:] = [(start, found)]
            part = found[span.start - start : span.stop - start]
            return integrate(predictor, part, h, self.draws, self.smoothing)

        mixed = 3 if is_plain(predictor.likelihood) else self.draws
        return Blocks(make, rows, 8 * mixed * math.prod(predictor.network.output_shape), at_once)

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        spans = budget.spans(data.count(x), self._rows_at_once())
        f = torch.cat([self._outputs(data.take(x, rows)).draws(self.draws) for rows in spans], 1)
        return f, self.hyperparameters.expand(len(f), -1)

    def _components(self) -> Components:
        blocks = self.gaussian.blocks
        if len(blocks) > 1 or not blocks[0].final or self._split[1] is not None:
            raise UndefinedError(
                "Laplace's predictions need a backward pass through the network, so they cannot "
                "be a plain module, unless only the output layer is random. Fit with "
                "parameters='last_layer', or with a sampler, an ensemble or a variational method."
            )
        return LastLayer(self)

    def _centre(self, x: Inputs) -> Tensor:
        network = self.predictor.network
        spans = budget.spans(data.count(x), rows_at_once(network))
        return torch.cat([Linearisation(network, [], data.take(x, rows)).output for rows in spans])

    def _rows_at_once(self) -> int:
        network, (exact, drawn) = self.predictor.network, self._split
        outputs = math.prod(network.output_shape)
        held = exact.values_per_row(outputs)
        if drawn is not None:
            held += outputs * _DRAWS // 4
        if not all(block.final for block in exact.blocks):
            held += outputs * network.values_per_row // 8
        return rows_at_once(network, held)

    def _outputs(self, x: Inputs) -> Outputs:
        network, (exact, drawn) = self.predictor.network, self._split
        linear = Linearisation(network, exact.blocks, x, self.widths)
        self.predictor.require_finite(linear.output)
        deviations = None if drawn is None else tangents(network, x, drawn, self.widths)
        spread = exact.output_spread(linear, self.by_layer, self.few_outputs)
        if isinstance(spread, Tensor):
            self.predictor.require_finite(spread)
        return Outputs(linear.output, spread, deviations)

    @cached_property
    def _split(self) -> tuple[WeightGaussian, dict[str, Tensor] | None]:
        """The weights that are integrated exactly, and draws of any others."""
        network, gaussian = self.predictor.network, self.gaussian
        is_few = math.prod(network.output_shape) <= self.few_outputs
        if not self.by_layer and (is_few or not isinstance(gaussian, BlockGaussian)):
            return gaussian, None
        exact, others = BlockGaussian([], []), gaussian
        if isinstance(gaussian, BlockGaussian):
            exact, others = gaussian.only(final=True), gaussian.only(final=False)
        if not (size := network.dtype.itemsize * sum(block.size for block in others.blocks)):
            return gaussian, None
        most, fewest, room = self.hidden_draws
        count = min(self.draws // 2 if self.by_layer else most, max(fewest, room // (3 * size)))
        drawn = others.draw(count, randomness.seeded(0, network.device))
        return exact, others.named(network.layout, drawn)

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        network = self.predictor.network
        changes = self.gaussian.flat(network.layout, self.gaussian.draw(n, generator))
        return changes.mul_(self.calibration.spread).add_(network.weights).to(network.dtype)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        network = self.predictor.network
        changes = self.gaussian.named(network.layout, self.gaussian.draw(n, generator))
        return (self._centre(x) + self._tangents(x, changes)).to(network.dtype)

    def _tangents(self, x: Inputs, changes: dict[str, Tensor]) -> Tensor:
        network = self.predictor.network
        spans = budget.spans(data.count(x), rows_at_once(network))
        return torch.cat(
            [tangents(network, data.take(x, rows), changes, self.widths) for rows in spans], 1
        )
