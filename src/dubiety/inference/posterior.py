"""What every posterior can do."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, cast

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs, Rows
from dubiety.errors import UndefinedError, require_count
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.inference.module import Components, Draws, PredictiveModule
from dubiety.model.distributions.observation import Choices, Observation
from dubiety.model.likelihoods import Bernoulli, Continuous, Likelihood, own
from dubiety.model.likelihoods.own import OwnLikelihood
from dubiety.model.predictive import Blocks, Predictive
from dubiety.model.predictor import Predictor
from dubiety.model.standardisation import Units
from dubiety.network import Snapshot
from dubiety.runtime import budget, randomness, storage
from dubiety.runtime.devices import without_autocast
from dubiety.runtime.files import PathLike

# The outputs that a calibration is measured on, at most; draws are thinned to fit, down to a few.
_UNSEEN_VALUES, _FEWEST_DRAWS = 1 << 24, 8


class Diagnostics(Protocol):
    """What a sampler reports of its run. See `dubiety.sampling.diagnostics.Diagnostics`."""

    predictions: Tensor
    log_joint: Tensor
    instability: float
    step_size: Tensor
    divergent: Tensor
    acceptance: Tensor | None
    rhat: dict[str, float]
    ess: dict[str, float]
    healthy: bool
    problems: list[str]
    verdict: str


@dataclass(eq=False, repr=False, kw_only=True)
class Posterior(ABC):
    """A distribution over a network's weights, which `dubiety.fit` and `dubiety.load` return.

    A subclass is a stored dataclass that says how to draw states and how to mix them.

    Args:
        predictor: The network, the likelihood and the units.
        notes: The lines of `summary`.
        results: What the method found, such as `log_evidence`.
        calibration: The corrections to predictions and functions; see `with_calibration`.
    """

    predictor: Predictor = field(default=None, metadata=storage.UNSAVED)  # type: ignore[assignment]
    notes: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)

    @abstractmethod
    def _blocks(self, x: Inputs) -> Blocks:
        """The components of the predictive mixture, for inputs ready for the network."""

    @abstractmethod
    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        """Weights ``(n, D)``, in the model's units."""

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """The outputs ``(S, N, O)`` and hyperparameters ``(S, H)`` that a prediction mixes.

        They are as yet uncorrected, and so are `_functions`. A posterior that defines this can be
        calibrated. Its `_blocks` must then apply `calibration`, which `_mixture` does.
        """
        raise UndefinedError(f"{self!r} cannot be calibrated, so it takes no validation rows.")

    def _components(self) -> Components:
        """`_blocks` as a module. For draws of the network's outputs, `_mixing` makes it."""
        raise self._not_a_module(
            "its predictions are not a fixed set of passes through the network"
        )

    def _mixing(self, outputs: nn.Module, h: Tensor) -> Components:
        """`_components`, from a module that gives the `outputs` of `_draws_at`."""
        h = self.calibration.hyperparameters(self.predictor.likelihood, h)
        return Draws(outputs, h, self.calibration)

    def _not_a_module(self, reason: str) -> UndefinedError:
        return UndefinedError(
            f"{self!r} cannot be a plain module: {reason}. A sampler's draws, an ensemble, a "
            "variational posterior, dropout and last-layer Laplace can."
        )

    def _centre(self, x: Inputs) -> Tensor:
        """The mean ``(N, O)`` of `_draws_at`."""
        spans = budget.spans(data.count(x), self._block_rows)
        return torch.cat([self._draws_at(data.take(x, rows))[0].mean(0) for rows in spans])

    def _mixture(self, x: Inputs, draws: int) -> Blocks:
        """`_blocks`, for a posterior whose `_draws_at` are so many `draws`."""
        predictor, network, calibration = self.predictor, self.predictor.network, self.calibration

        def make(rows: slice) -> Observation:
            f, h = self._draws_at(data.take(x, rows))
            h = calibration.hyperparameters(predictor.likelihood, h)
            return predictor.deferred(calibration.outputs(f), h)

        row_bytes = 8 * draws * math.prod(network.output_shape)
        return Blocks(make, data.count(x), row_bytes, network.rows_forward)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        """Outputs ``(n, N, O)`` of `n` draws."""
        return self.predictor.network.forward_all(self._draw(n, generator), x)

    def _chains(self, n: int, generator: torch.Generator) -> Tensor:
        """For each of `_draw`'s results, its chain, up to a multiple of the number of chains."""
        return torch.zeros(n, dtype=torch.long, device=generator.device)

    def predict(self, x: Any) -> Predictive:
        """The predictive distribution of the targets at the rows of `x`."""
        return self.predictive(x, self._dtype)

    @without_autocast()
    def predictive(self, x: Any, dtype: torch.dtype) -> Predictive:
        """As `predict`, with results in `dtype`."""
        suited, inputs = self._adapted_to(x)
        predictor = suited.predictor
        # Copied, because a large prediction reads its rows again later.
        blocks = suited._blocks(data.each(torch.clone, inputs))
        binary = isinstance(predictor.likelihood, Bernoulli)
        return Predictive(blocks, predictor.target_shape, dtype, binary=binary)

    @without_autocast()
    def sample_weights(self, n: int, *, seed: int = 0) -> dict[str, Tensor]:
        """`n` draws of each random parameter, ``(n, *shape)``, for use on raw data.

        They are as they were inferred: `calibration` acts on the network's outputs.
        """
        network = self.predictor.network
        tensors = self._raw(self._draw(n, self._generator(n, network.size, seed)))
        return {name: tensors[name].contiguous() for name in network.layout.slots}

    def sample_buffers(self, n: int, *, seed: int = 0) -> dict[str, Tensor]:
        """The learned BatchNorm statistics that go with ``sample_weights(n, seed=seed)``."""
        chains = self._chains(n, self._generator(n, 1, seed))
        statistics = self.predictor.network.reference.statistics
        return {name: stack[chains % len(stack)] for name, stack in statistics.items()}

    @property
    def point_estimates(self) -> dict[str, Tensor]:
        """The parameters that are not random."""
        network = self.predictor.network
        tensors = self._raw(network.weights[None]).items()
        return {name: t[0].clone() for name, t in tensors if name not in network.layout.slots}

    @without_autocast()
    def sample_functions(self, x: Any, n: int, *, seed: int = 0) -> Tensor:
        """`n` functions at the rows of `x`, ``(n, N, ...)``; a seed gives the same for any `x`.

        They are the targets' means for a continuous likelihood or a regressor's mixture, and
        otherwise the network's outputs: logits or log rates.
        """
        if self.predictor.likelihood.has_shape_outputs:
            return self.sample_means(x, n, seed=seed).reshape(n, -1, *self.predictor.target_shape)
        return self._sample_outputs(x, n, seed)

    def sample_means(self, x: Any, n: int, *, seed: int = 0) -> Tensor:
        """`n` draws ``(n, N, K)`` of the targets' means or the classes' probabilities."""
        f, likelihood = self._sample_outputs(x, n, seed).double(), self.predictor.likelihood
        f = f.reshape(n, f.shape[1], -1)
        if isinstance(likelihood, Continuous):
            return f
        suited, inputs = self._adapted_to(x)
        h = suited._hyperparameters_for(inputs, n, self._generator(n, 1, seed))
        family: Any = suited.predictor.given(f, self.calibration.hyperparameters(likelihood, h))
        if likelihood.has_shape_outputs:
            family = family.exposed(torch.ones_like(f[0, :, :1]))
        return family.log_probs.exp().flatten(2) if isinstance(family, Choices) else family.mean

    def _hyperparameters_for(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        """Those ``(n, H)`` that go with `_functions`; by default, their mean."""
        return self._draws_at(data.take(x, slice(2)))[1].mean(0).expand(n, -1)

    def _sample_outputs(self, x: Any, n: int, seed: int) -> Tensor:
        suited, inputs = self._adapted_to(x)
        predictor = suited.predictor
        network, shape = predictor.network, predictor.target_shape
        width = data.count(inputs) * math.prod(network.output_shape)
        f = suited._functions(inputs, n, self._generator(n, width + network.size, seed))
        predictor.require_finite(f)
        centre = None if self.calibration.spread == 1 else suited._centre(inputs)
        f = self.calibration.outputs(f, centre)
        if isinstance(predictor.likelihood, Continuous):
            f = f[..., : math.prod(shape)]
            if targets := predictor.units.targets:
                f = (targets.shift + targets.scale * f).to(self._dtype)
        return f.reshape(
            n, -1, *(shape if f.shape[2] == math.prod(shape) else network.output_shape)
        )

    @property
    def log_evidence(self) -> float:
        """``log p(y | X)``, where the method estimates it."""
        return float(self._result("log_evidence"))

    @property
    def elbo(self) -> float:
        """The evidence lower bound, for a variational method."""
        return float(self._result("elbo"))

    @property
    def diagnostics(self) -> Diagnostics:
        """How a sampler's run went."""
        return cast(Diagnostics, self._result("diagnostics"))

    @property
    def validation_loss(self) -> dict[str, float]:
        """A validation row's log-loss under the ``"posterior"``.

        If the network was pretrained, also that under it, ``"plain"`` and temperature-``"scaled"``.
        """
        return dict(self._result("validation_loss"))

    def with_calibration(
        self, *, spread: float = 1.0, temperature: float = 1.0, noise: float = 1.0
    ) -> Self:
        """A copy with these corrections in place of the measured ones; by default, with none.

        Args:
            spread: Multiplies the draws' deviations from their mean, in the network's outputs.
            temperature: Divides logits.
            noise: Multiplies the scale of the noise, if that was learned.
        """
        return self.calibrated(Calibration(spread, temperature, noise), "as asked")

    def calibrated(self, calibration: Calibration, source: str) -> Self:
        """A copy with this `calibration`, whose `source` the summary gives."""
        notes = self.notes | {"calibration": f"{calibration}, {source}"}
        return replace(self, calibration=calibration, notes=notes)

    def unseen(self, rows: Rows) -> list[Unseen]:
        """`_draws_at` at `rows` in the model's units; at evenly spaced ones, if they are many."""
        width = math.prod(self.predictor.network.output_shape)
        stride = math.ceil(len(rows) * width * _FEWEST_DRAWS / _UNSEEN_VALUES)
        draws, found = max(_FEWEST_DRAWS, _UNSEEN_VALUES // (len(rows) * width)), []
        for piece in rows.pieces():
            suited, some = self._suited_to(piece.x), piece[::stride]
            for span in budget.spans(len(some), suited._block_rows):
                f, h = suited._draws_at(some[span].x)
                self.predictor.require_finite(f)
                if len(f) > draws:
                    kept = torch.randperm(len(f), generator=randomness.seeded(0))[:draws]
                    f, h = f[kept] + (f.mean(0) - f[kept].mean(0)), h[kept]
                found.append(Unseen(f.to(some.y), h.to(some.y), some[span]))
        return found

    def summary(self) -> str:
        """What was fitted, how, and why."""
        width = max(map(len, self.notes), default=0)
        return "\n".join(f"{name:<{width}}  {text}" for name, text in self.notes.items())

    def __repr__(self) -> str:
        return f"Posterior({self.notes.get('method', '')})"

    def save(self, path: PathLike, *, frozen: bool = True) -> None:
        """Write one file, which ``dubiety.load(path, net)`` reads.

        Args:
            path: The file.
            frozen: Whether to include the frozen weights. If not, `load` takes them from `net`,
                and checks them.
        """
        storage.write(path, SavedPosterior.of(self, frozen))

    def to_module(self, level: float | None = 0.9) -> PredictiveModule:
        """`predict` as a plain module, for `torch.export` and ONNX, with any number of rows.

        It takes tensors as `predict` does, unchecked, and returns a dict. For numbers that has
        ``mean``, ``std``, ``epistemic_std``, ``aleatoric_std``, and the interval's ``lower`` and
        ``upper``. For classes it has ``probs``, ``entropy`` and ``mutual_information``.

        Args:
            level: The probability within the interval. `None` leaves it out, which is quicker.
        """
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            return PredictiveModule(self._components(), self.predictor, level, self._dtype)

    def _adapted_to(self, x: Any) -> tuple[Self, Inputs]:
        """This posterior for inputs like `x`, and those made ready for the network."""
        predictor, inputs = self.predictor.adapted_to(x)
        return self if predictor is self.predictor else replace(self, predictor=predictor), inputs

    def _suited_to(self, x: Inputs) -> Self:
        """This posterior for inputs like `x`, which are ready for the network."""
        network = self.predictor.network.adapted_to(x)
        if network is self.predictor.network:
            return self
        return replace(self, predictor=replace(self.predictor, network=network))

    @property
    def _block_rows(self) -> int:
        """How many rows to give `_draws_at`."""
        network = self.predictor.network
        row_bytes = 256 * math.prod(network.output_shape)
        return max(1, min(network.rows_forward, budget.BLOCK_BYTES // row_bytes))

    @property
    def _dtype(self) -> torch.dtype:
        """The network's, unless the targets' offset would swallow their spread in it."""
        targets = self.predictor.units.targets
        swallowed = targets is not None and bool((targets.shift.abs() > 1e4 * targets.scale).any())
        return torch.float64 if swallowed else self.predictor.network.dtype

    def _result(self, name: str) -> Any:
        if name not in self.results:
            raise UndefinedError(f"{self!r} has no {name}.")
        return self.results[name]

    def _generator(self, n: int, values_each: int, seed: int) -> torch.Generator:
        network = self.predictor.network
        require_count("n", n)
        budget.require(n * values_each * network.dtype.itemsize, f"{n:,} draws", "Ask for fewer.")
        return randomness.seeded(seed, network.device)

    def _raw(self, weights: Tensor) -> dict[str, Tensor]:
        """Every parameter ``(n, *shape)``, in the user's units."""
        network = self.predictor.network
        fixed = {k: t.detach().expand(len(weights), *t.shape) for k, t in network.tensors.items()}
        return self.predictor.units.fold(network, fixed | network.layout.unflatten(weights))


@dataclass(frozen=True)
class SavedPosterior:
    """A posterior, apart from its network's code."""

    posterior: Posterior
    network: Snapshot
    likelihood: Likelihood | OwnLikelihood
    units: Units
    target_shape: tuple[int, ...]
    columns: list[str] | None

    @classmethod
    def of(cls, posterior: Posterior, frozen: bool = True) -> Self:
        p = posterior.predictor
        return cls(
            posterior,
            Snapshot.of(p.network, frozen=frozen),
            own.stored(p.likelihood, p.network, math.prod(p.target_shape)),
            p.units,
            p.target_shape,
            p.columns,
        )

    def onto(self, module: nn.Module, likelihood: Any = None) -> Posterior:
        """The posterior. A `likelihood` of the user's own is code, so it must be given again."""
        network = self.network.onto(module)
        likelihood = own.restored(self.likelihood, likelihood, network)
        predictor = Predictor(network, likelihood, self.units, self.target_shape, self.columns)
        return replace(self.posterior, predictor=predictor)
