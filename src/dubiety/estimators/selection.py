"""Choosing a dense network's size by its evidence (MacKay 1992)."""

from dataclasses import replace

from dubiety.estimators.recipe import Recipe
from dubiety.laplace.method import Laplace
from dubiety.model.likelihoods import Gaussian

# Hidden widths, from the largest network to none at all.
CANDIDATES = ((30, 30, 30), (16, 16), (32,), (16,), (8,), (4,), ())
# A larger network must be this much more probable, in nats, than a smaller.
_MARGIN = 1.0


def by_evidence(recipe: Recipe, effort: str) -> tuple[Recipe, str]:
    """`recipe` with the best hidden widths, and a line for the summary."""
    # Under constant normal noise the evidence is exact in the noise, and far quicker to find.
    plain = (
        replace(recipe, likelihood=Gaussian()) if recipe.likelihood.outputs_are_means else recipe
    )
    structure, found = "auto", {}
    for hidden in CANDIDATES:
        posterior = replace(plain, hidden=hidden).fit(
            method=Laplace(structure=structure), effort=effort
        )
        # Evidences are comparable only under one structure, which the largest network sets.
        structure, found[hidden] = posterior.results["structure"], posterior.log_evidence
    best = next(h for h in CANDIDATES[::-1] if found[h] > max(found.values()) - _MARGIN)
    listed = ", ".join(f"{_name(hidden)}: {found[hidden]:,.1f}" for hidden in CANDIDATES[::-1])
    return replace(recipe, hidden=best), f"{_name(best)}, chosen by log evidence ({listed})"


def _name(hidden: tuple[int, ...]) -> str:
    return "-".join(map(str, hidden)) or "none"
