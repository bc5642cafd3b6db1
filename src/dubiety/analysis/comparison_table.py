"""The result of a comparison: its table, and what may be concluded from it."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd
from torch import Tensor

from dubiety.analysis.averages import Averages
from dubiety.analysis.loo import LeaveOneOut
from dubiety.inference.posterior import Posterior

# Leave-one-out is not to be trusted if more than this share of rows is doubtful.
_DOUBTFUL = 0.05


@dataclass(frozen=True)
class Entry:
    """One candidate's fit."""

    posterior: Posterior
    seconds: float
    held_out: Tensor  # each held-out row's score by the comparison's criterion; higher is better
    scores: dict[str, float]
    loo: LeaveOneOut | None
    basis: str  # evidences are comparable if they share this

    @property
    def evidence(self) -> float | None:
        """The log evidence, or else the ELBO."""
        results = self.posterior.results
        return results.get("log_evidence", results.get("elbo"))


@dataclass(frozen=True, repr=False)
class Comparison:
    """Fitted candidates, by name. Printing gives the `table` and the `notes`."""

    entries: dict[str, Entry]
    criterion: str = "log_likelihood"  # the column that ranks them
    averages: Averages | None = None  # if the held-out rows do not count alike

    @property
    def posteriors(self) -> dict[str, Posterior]:
        return {name: entry.posterior for name, entry in self.entries.items()}

    @property
    def best(self) -> str:
        """The candidate that does best on the held-out rows, by the `criterion`."""
        scores = {name: entry.held_out.numpy() for name, entry in self.entries.items()}
        return max(scores, key=lambda name: self._averages.mean(scores[name]))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each candidate, best first. A figure that it does not define is missing."""
        rows = {}
        for name, entry in self.entries.items():
            results = entry.posterior.results
            figures = {key: results.get(key) for key in ("log_evidence", "elbo")}
            figures["loo"] = entry.loo and float(entry.loo.scores.mean())
            behind, error = self._gap(self.best, name)
            held_out = {"log_likelihood": 0.0, "behind": behind, "behind_se": error} | entry.scores
            rows[name] = figures | held_out | {"seconds": entry.seconds}
        frame = pd.DataFrame.from_dict(rows, orient="index").astype("Float64")
        return frame.sort_values("behind", kind="stable")

    @property
    def comparable(self) -> dict[str, list[str]]:
        """The candidates with an evidence or an ELBO, grouped by how it was obtained."""
        groups = defaultdict(list)
        for name, entry in self.entries.items():
            if entry.evidence is not None:
                groups[entry.basis].append(name)
        return dict(groups)

    @property
    def conflicts(self) -> list[tuple[str, str]]:
        """Pairs in which the evidence prefers the first, and held-out rows clearly the second."""
        pairs = (pair for names in self.comparable.values() for pair in permutations(names, 2))
        evidence = {name: entry.evidence or 0.0 for name, entry in self.entries.items()}
        return [
            (a, b)
            for a, b in pairs
            if evidence[a] > evidence[b] and (gap := self._gap(b, a))[0] > 2 * gap[1]
        ]

    @property
    def misspecified(self) -> bool:
        return bool(self.conflicts)

    @property
    def notes(self) -> list[str]:
        """Which figures are comparable, and any warnings."""
        rows = len(self.entries[self.best].held_out)
        notes = [f"Held-out scores, on {rows:,} rows, are comparable across all candidates."]
        if self.criterion != "log_likelihood":
            notes = [
                f"Candidates are ranked by {self.criterion}, on {rows:,} held-out rows. Some give "
                "densities and others probabilities, so log_likelihood and loo cannot rank them."
            ]
        if groups := self.comparable:
            listed = "; ".join(f"{', '.join(names)} ({basis})" for basis, names in groups.items())
            notes.append(f"Evidence and ELBO are comparable only within a group: {listed}.")
        loo = {name: entry.loo for name, entry in self.entries.items() if entry.loo}
        if loo:
            notes.append("loo estimates log_likelihood from the training rows alone.")
        shares = {name: float(found.doubtful.double().mean()) for name, found in loo.items()}
        if poor := [f"{name} ({s:.0%})" for name, s in shares.items() if s > _DOUBTFUL]:
            notes.append(f"loo is unreliable where many rows sway the fit: {', '.join(poor)}.")
        if conflicts := self.conflicts:
            a, b = max(conflicts, key=lambda pair: self._gap(pair[1], pair[0]))
            gap, error = self._gap(b, a)
            notes.append(
                f"The model may be misspecified: the evidence prefers {a} to {b}, but {b} predicts "
                f"held-out rows better, by {gap:.3g} ± {error:.2g} a row. Check the prior and the "
                "likelihood, and until then trust the held-out scores."
            )
        return notes

    def __repr__(self) -> str:
        table = self.table.dropna(axis=1, how="all").astype(float)
        return "\n".join(
            [table.to_string(na_rep="", float_format="{:.3f}".format), "", *self.notes]
        )

    @property
    def _averages(self) -> Averages:
        return self.averages or Averages(np.ones(len(next(iter(self.entries.values())).held_out)))

    def _gap(self, better: str, worse: str) -> tuple[float, float]:
        """The difference in the held-out score, and its paired standard error."""
        differences = self.entries[better].held_out - self.entries[worse].held_out
        gap = self._averages.estimate(differences.double().numpy())
        return gap.mean, gap.error
