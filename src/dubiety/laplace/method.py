"""The Laplace approximation, with MacKay's evidence framework."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubiety import data
from dubiety.errors import InputError, require_count
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.laplace.evidence import Evidence
from dubiety.laplace.fisher import is_location_scale
from dubiety.laplace.leave_one_out import widened
from dubiety.laplace.narrowing import narrowed, predicts_classes
from dubiety.laplace.noise_level import is_plain
from dubiety.laplace.posterior import FEW_OUTPUTS, Linearised
from dubiety.laplace.structure import SMALL, STRUCTURES, Scheme
from dubiety.model.joint import Model
from dubiety.network.jacobians.linearisation import input_gradients, rows_at_once
from dubiety.runtime.checkpoints import resuming

# Training: its least steps; its rounds, and the least steps of one; the first round's extra length,
# in rounds; and how many of the last have the full curvature, where the others have Kronecker's.
_STEPS, _ROUNDS, _ROUND_STEPS, _HEAD_START, _EXACT_ROUNDS = 6000, 20, 100, 2, 4
# A prediction's draws: usually, and at least; and the most logits that they give one label.
_DRAWS, _FEWEST_DRAWS, _MOST_LOGITS = 64, 8, 1 << 18


@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """A Gaussian at the mode, with precision ``J.T @ Fisher @ J + prior`` (MacKay 1992).

    Prior scales and noise are set by maximising the evidence: afterwards if the network is
    pretrained, and otherwise in turn with training. Predictions go through the network
    linearised at the mode (Immer et al. 2021).

    Args:
        structure: ``"full"``, ``"kronecker"``, ``"diagonal"``, or ``"auto"`` for the richest
            that fits the budget.
        probes: Backward passes for each row, for a Kronecker or diagonal curvature. With one for
            each output it is exact; fewer take random directions. By default, few rows get many.
        draws: How many draws of the outputs a prediction mixes, unless it is exactly normal.
            By default 64, or as few as 8 where a row has many labels or very many classes.
        narrow: For classes without validation rows, whether the spread is cut until it scores the
            training rows about as well as the mode does. A confident classifier needs that.
        epochs: Passes over the data, if the network is not pretrained. By default, by its size.
        batch_size: Rows in each training step. By default, by the size of the data.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x + 3), noise, method="laplace")
    >>> round(posterior.predict([[0.0]]).epistemic_std.item(), 2)  # 1 / sqrt(100)
    0.1
    """

    name = "laplace"
    structure: str = "auto"
    probes: int | None = None
    draws: int | None = None
    narrow: bool = True
    epochs: int | None = None
    batch_size: int | None = None

    def check(self) -> None:
        if self.structure not in STRUCTURES:
            raise InputError(
                f"structure must be one of {', '.join(STRUCTURES)}, not {self.structure!r}."
            )
        if self.draws is not None:
            require_count("draws", self.draws, 2)
        if self.probes is not None:
            require_count("probes", self.probes)

    def fit(self, model: Model, run: Run) -> Linearised:
        scheme = Scheme.for_model(model, self.structure, self.probes, run.effort)
        evidence = Evidence(model, scheme, run.generator)
        training = _tune(evidence, run) if model.pretrained else self._train(evidence, run)
        results, notes = _findings(evidence)
        by_layer = _draws_by_layer(model, scheme)
        posterior = Linearised(
            predictor=model.predictor,
            gaussian=evidence.precision.inverse(),
            hyperparameters=evidence.h,
            draws=self.draws or _enough_draws(model, scheme, by_layer),
            by_layer=by_layer,
            widths=list(evidence.widths),
            notes={"training": training} | scheme.notes() | notes,
            results=results,
        )
        if run.validation is not None:  # `fit` calibrates on them
            return posterior
        if predicts_classes(posterior):
            return narrowed(posterior, model) if self.narrow else posterior
        # A stated prior defines the posterior that the user wants.
        is_open = evidence.scales.anchor is not None and not model.pretrained
        return widened(posterior, model) if is_open else posterior

    def passes_once(self, model: Model) -> bool:
        return model.pretrained and model.likelihood.has_classes  # a noise takes further passes

    def _train(self, evidence: Evidence, run: Run) -> str:
        """Alternate between the weights and the hyperparameters."""
        model, scheme = evidence.model, evidence.scheme
        least = _STEPS if model.network.structure.dense else _STEPS // 3  # others cost more
        plan = training.Plan.for_model(model, run.effort, self.epochs, self.batch_size, least)
        rounds = max(1, min(round(_ROUNDS * run.effort**0.5), plan.steps // _ROUND_STEPS))
        rounds = rounds if evidence.learns else 1
        small = model.network.size <= SMALL
        # The first round is longer: the evidence would prune what has not yet learned anything.
        first, *rest = torch.arange(plan.steps).tensor_split(rounds + _HEAD_START)[_HEAD_START:]
        lengths = [int(first[-1]) + 1 if rest else plan.steps, *map(len, rest)]
        rough = scheme
        if scheme.structure == "full" and not small and len(model.data) > SMALL:
            rough = Scheme.for_model(model, "kronecker", None, run.effort)
        with run.progress("Training", plan.steps) as advance:
            rounds_left = resuming(
                enumerate(lengths, 1), evidence, skipped=lambda n: advance(sum(lengths[:n]))
            )
            for number, steps in rounds_left:
                evidence.train(replace(plan, steps=steps), advance)
                evidence.measure(rough if number <= rounds - _EXACT_ROUNDS else scheme)
                evidence.update()
                if number == len(lengths):
                    _converge(evidence, 30 if small else 1)
            evidence.measure(scheme)
        return f"{plan}, in {rounds} round(s), and then Gauss-Newton steps"


def _draws_by_layer(model: Model, scheme: Scheme) -> bool:
    """Whether a row's whole covariance would be too large, needless, or depend on its length."""
    network, shape = model.network, model.network.output_shape
    if is_location_scale(model.likelihood):
        return False  # each target needs only its own variance
    lengths = [part.shape[1:2] for part in data.parts(model.data.sample.x)]
    has_positions = len(shape) > 1 or (network.structure.last is None and shape in lengths)
    return has_positions or math.prod(shape) > FEW_OUTPUTS or scheme.is_output_layer


def _enough_draws(model: Model, scheme: Scheme, by_layer: bool) -> int:
    """Four for each of the output layer's units give every position its exact covariance."""
    outputs, count = math.prod(model.network.output_shape), _DRAWS
    units = next((block.shape[1] for block in scheme.blocks if block.final), outputs)
    if by_layer and scheme.is_output_layer and units < outputs:
        count = min(count, 4 * units)
    if by_layer:
        count = min(count, _MOST_LOGITS // (getattr(model.likelihood, "classes", None) or units))
    return max(_FEWEST_DRAWS, count)


def _converge(evidence: Evidence, rounds: int) -> None:
    """Take Gauss-Newton steps. A linear model reaches its mode."""
    for _ in range(rounds):
        if evidence.polish() < 1e-9:
            return
        evidence.measure(evidence.scheme)
        evidence.update()
    evidence.polish()


def _tune(evidence: Evidence, run: Run) -> str:
    """Set the hyperparameters of a trained network."""
    passes = 3 if len(evidence.h) and not is_plain(evidence.model.likelihood) else 1
    with run.progress("Measuring curvature", passes * len(evidence.model.data)) as advance:
        for _ in range(passes):
            evidence.measure(evidence.scheme, advance)
            evidence.maximise()
    return "none: the weights were given"


def _findings(evidence: Evidence) -> tuple[dict[str, Any], dict[str, str]]:
    """The posterior's results, and their lines in its summary."""
    model, scales = evidence.model, evidence.scales
    size, gamma = model.network.size, float(evidence.precision.determined().sum())
    if scales.is_flat and gamma < size - 0.5:
        raise InputError(
            f"The data determine only {gamma:,.0f} of the {size:,} weights, so under a flat prior "
            "there is no posterior. Use prior='auto' or Normal(std)."
        )
    fit = evidence.data_fit
    results: dict[str, Any] = {"structure": evidence.scheme.structure, "data_fit": fit}
    results["effective_parameters"] = gamma
    notes = {"effective parameters": f"{gamma:,.1f} of {size:,}"}
    if not scales.is_flat:
        occam = evidence.log_occam_factor
        results |= {"log_evidence": fit + occam, "log_occam_factor": occam}
        results["prior_std"] = scales.stds(model)
        notes["log evidence"] = f"{fit + occam:,.1f} = data fit {fit:,.1f} + Occam {occam:,.1f}"
    if scales.anchor is not None:
        notes["prior scales"] = f"{len(scales.anchor):,}, set by the evidence"
    if (relevance := _relevance(model)) is not None:
        results["relevance"] = relevance
        best = relevance.argsort(descending=True)[:10].tolist()
        shown = ", ".join(f"{i}: {relevance[i]:.2f}" for i in best)
        notes["input relevance"] = shown if len(relevance) == len(best) else f"{shown}, ..."
    return results, notes


def _relevance(model: Model) -> Tensor | None:
    """The outputs' typical slope along each input, times its spread, as a share of the largest."""
    network = model.network
    x = model.data.spread(max(16, min(256, rows_at_once(network)))).x
    if network.structure.first is None or not isinstance(x, Tensor):
        return None
    means = math.prod(model.predictor.target_shape) if model.likelihood.outputs_are_means else None
    slopes = input_gradients(network, x, means)
    spread = model.data.spread(1 + 2**20 // x[0].numel()).x.std(0, correction=0)  # type: ignore[union-attr]
    drive = (slopes.square().mean(0).sqrt() * spread).flatten()
    return drive / drive.max().clamp(min=torch.finfo(drive.dtype).tiny)
