"""The default method: an ensemble of short microcanonical chains."""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from dubiety.errors import require_positive
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.model.joint import Model
from dubiety.runtime.progress import Advance
from dubiety.sampling import chains, leave_one_out
from dubiety.sampling.chains import MarkovChains
from dubiety.sampling.kernels import microcanonical
from dubiety.sampling.kernels.density import Chains
from dubiety.sampling.kernels.microcanonical import STEPS


@dataclass(frozen=True)
class Course:
    """What each chain does once it has been trained."""

    warmup: int
    draws: int
    thinning: int
    tolerance: float

    @property
    def steps(self) -> int:
        return self.warmup + self.draws * self.thinning

    def sample(
        self, model: Model, start: Tensor, generator: torch.Generator, advance: Advance
    ) -> Chains:
        options = asdict(self)
        return microcanonical.sample(model, start, generator=generator, advance=advance, **options)

    def __str__(self) -> str:
        return (
            f"{self.warmup:,} tuning steps, then {self.draws:,} draws {self.thinning:,} steps apart"
        )


@dataclass(frozen=True, kw_only=True)
class MCLMC(Method):
    """Microcanonical Langevin Monte Carlo (Robnik et al. 2023), from optimised starting points.

    Each chain is trained by Adam from its own random start (Sommer et al. 2025), tunes itself,
    and then samples with the tuning frozen. A step uses every row. On a network each chain stays
    near its own mode, so the result is an ensemble of local posteriors.

    Args:
        chains: How many run side by side.
        warmup: The steps in which a chain tunes itself.
        draws: The states that each chain keeps.
        thinning: The steps from one draw to the next.
        tolerance: The variance of the energy error per dimension: smaller is less biased, and
            slower.
        calibrate: Under the automatic prior, whether leave-one-out scores set the spread of
            logits, or the noise. The draws of the weights stay as they were sampled.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method="mclmc")
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "mclmc"
    chains: int = 6
    warmup: int | None = None
    draws: int | None = None
    thinning: int | None = None
    tolerance: float | None = None
    calibrate: bool = True

    def check(self) -> None:
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)

    def fit(self, model: Model, run: Run) -> MarkovChains:
        course = self.course(
            model, usual_steps(model.network.size, len(model.data), run.effort), run.effort
        )
        plan = training.Plan.for_model(model, run.effort)
        found = chains.run_chains(model, run, self.chains, plan, course.sample, course.steps)
        text = f"{self.chains} local chains; each took {course}"
        posterior = MarkovChains.of(model, found, plan, text, local=True)
        return leave_one_out.calibrated(posterior, model) if self.calibrate else posterior

    def course(self, model: Model, steps: float, effort: float = 1.0) -> Course:
        """The options, completed for a chain of about so many `steps`."""
        size = model.network.size
        most = training.affordable_steps(model, max(1, effort), self.chains, len(model.data))
        steps = min(steps, most)
        usual = math.ceil(min(2400, max(160, min(16_000 / size, most / 3))) / self.chains)
        draws = chains.draws_within_budget(model, self.chains, self.draws, usual)
        return Course(
            warmup=STEPS * math.ceil((self.warmup or steps / 2) / STEPS),
            draws=draws,
            thinning=STEPS * max(1, round((self.thinning or steps / 2 / draws) / STEPS)),
            tolerance=self.tolerance or min(6e-3, max(1e-4, 4e-6 * size)),
        )


def usual_steps(weights: int, rows: int, effort: float = 1.0) -> float:
    """Fewer steps where each is expensive, and enough for a small model to be nearly exact."""
    steps = effort * min(3400, max(400, 7.5e6 / math.sqrt(weights * rows)))
    # With more weights than rows the warm start overfits, and takes this long to forget.
    return max(steps, 800) if weights > rows else steps
