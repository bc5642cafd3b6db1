"""The Laplace approximation, with MacKay's evidence framework."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubiety.errors import InputError, require_count
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.laplace.evidence import Evidence
from dubiety.laplace.noise_level import is_plain
from dubiety.laplace.posterior import Linearised
from dubiety.laplace.structure import STRUCTURES, Scheme
from dubiety.model.joint import Model
from dubiety.network.jacobians.linearisation import input_gradients, rows_at_once
from dubiety.runtime.checkpoints import resuming

# Training: its least steps; its rounds, and the least steps of one; the first round's extra length,
# in rounds; and how many of the last have the full curvature, where the others have Kronecker's.
_STEPS, _ROUNDS, _ROUND_STEPS, _HEAD_START, _EXACT_ROUNDS = 6000, 20, 100, 2, 4
# With at most this many weights or rows, any curvature is cheap.
_SMALL = 200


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
        narrow: For classes, whether `predict` narrows the logits' spread until, on the training
            rows, it stays near the mode's probabilities. A confident classifier needs that.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x + 3), noise, method="laplace")
    >>> round(posterior.predict([[0.0]]).epistemic_std.item(), 2)  # 1 / sqrt(100)
    0.1
    """

    name = "laplace"
    structure: str = "auto"
    probes: int | None = None
    draws: int = 64
    narrow: bool = True
    epochs: int | None = None
    batch_size: int | None = None

    def check(self) -> None:
        if self.structure not in STRUCTURES:
            raise InputError(
                f"structure must be one of {', '.join(STRUCTURES)}, not {self.structure!r}."
            )
        require_count("draws", self.draws, 2)
        if self.probes is not None:
            require_count("probes", self.probes)

    def fit(self, model: Model, run: Run) -> Linearised:
        scheme = Scheme.for_model(model, self.structure, self.probes, run.effort)
        evidence = Evidence(model, scheme, run.generator)
        training = _tune(evidence, run) if model.pretrained else self._train(evidence, run)
        results, notes = _findings(evidence)
        posterior = Linearised(
            predictor=model.predictor,
            gaussian=evidence.precision.inverse(),
            hyperparameters=evidence.h,
            draws=self.draws,
            notes={"training": training} | scheme.notes() | notes,
            results=results,
        )
        if self.narrow and model.likelihood.has_classes:
            work = model.network.size * math.prod(model.network.output_shape)
            sample = model.data.spread(max(32, min(256, int(6e8 / work))))
            posterior.narrow(sample.x, sample.y, len(model.data))
            posterior.notes["predictions"] = f"logits' spread times {posterior.narrowed:.2f}"
        return posterior

    def _train(self, evidence: Evidence, run: Run) -> str:
        """Alternate between the weights and the hyperparameters."""
        model, scheme = evidence.model, evidence.scheme
        plan = training.Plan.for_model(model, run.effort, self.epochs, self.batch_size, _STEPS)
        rounds = max(1, min(round(_ROUNDS * run.effort**0.5), plan.steps // _ROUND_STEPS))
        rounds = rounds if evidence.learns else 1
        small = model.network.size <= _SMALL
        # The first round is longer: the evidence would prune what has not yet learned anything.
        first, *rest = torch.arange(plan.steps).tensor_split(rounds + _HEAD_START)[_HEAD_START:]
        lengths = [int(first[-1]) + 1 if rest else plan.steps, *map(len, rest)]
        rough = scheme
        if scheme.structure == "full" and not small and len(model.data) > _SMALL:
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
        notes["input relevance"] = shown + ", ..." * (len(relevance) > len(best))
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
