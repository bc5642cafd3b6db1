"""The user's validation rows: reading them, and calibrating and scoring a posterior on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from dubiety.data import Data, Rows, as_rows
from dubiety.errors import InputError
from dubiety.inference import calibration, starts
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.inference.posterior import Posterior
from dubiety.inference.samples import Samples
from dubiety.model.joint import Model
from dubiety.runtime import randomness


@contextmanager
def _named() -> Iterator[None]:
    """A block whose refusals say that they are about these rows."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"In validation: {error}") from error


@_named()
def read(validation: Any, seed: int) -> Rows:
    """`validation`, in any form that the data may have."""
    return as_rows(validation, seed)


@_named()
def for_model(given: Rows, model: Model) -> Rows:
    """The `given` rows, checked and in the model's units."""
    predictor = model.predictor

    def inward(rows: Data) -> Data:
        if predictor.columns and rows.columns and isinstance(rows.x, Tensor):
            if absent := [repr(name) for name in predictor.columns if name not in rows.columns]:
                raise InputError(f"X lacks columns that the fit has: {', '.join(absent)}.")
            rows = replace(rows, x=rows.x[:, [rows.columns.index(c) for c in predictor.columns]])
        return predictor.inward(rows)

    return given.mapped(inward)


def plain_outputs(model: Model, rows: Rows) -> list[Unseen]:
    """Those of the trained network alone, with the noise of its training rows."""
    state = starts.initial(model, 1, randomness.seeded(0, model.network.device))
    return Samples(predictor=model.predictor, states=state[None]).unseen(rows)


def calibrated(
    posterior: Posterior, model: Model, rows: Rows, plain: list[Unseen] | None
) -> Posterior:
    """`posterior`, calibrated on `rows`, with a note of its score and the `plain` network's."""
    likelihood, unseen = model.likelihood, posterior.unseen(rows)
    found = model.data.ranks.first(calibration.validated(likelihood, unseen))
    count = sum(len(part.rows) for part in unseen)
    posterior = posterior.calibrated(found, f"from {count:,} validation rows")

    def loss(draws: list[Unseen], factors: Calibration) -> float:
        """A row's, in the user's units."""
        jacobian = model.log_jacobian / model.total_weight
        return -calibration.score(likelihood, draws, factors) - jacobian

    losses = {"posterior": loss(unseen, found)}
    text = f"log-loss {losses['posterior']:.4g}"
    if plain is not None:
        losses["plain"] = loss(plain, Calibration())
        losses["scaled"] = loss(plain, calibration.measure(likelihood, plain))
        factor = "temperature" if likelihood.has_classes else "noise"
        text += (
            f"; the plain network has {losses['plain']:.4g}, "
            f"or {losses['scaled']:.4g} at its best {factor}"
        )
    posterior.notes["validation"] = text
    return replace(posterior, results=posterior.results | {"validation_loss": losses})
