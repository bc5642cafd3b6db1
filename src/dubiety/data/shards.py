"""Rows that are spread over several processes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.data.rows import Change, Data, Rows, joined
from dubiety.data.stream import WINDOW_ROWS
from dubiety.errors import InputError
from dubiety.runtime.ranks import Ranks


@dataclass(frozen=True)
class Shards(Rows):
    """This process's `own` rows, which are the `share` of all `rows`.

    If every process was given the same rows, each also keeps them all, as `everything`.
    """

    own: Rows
    share: float
    rows: int
    common: Data  # the sample
    team: Ranks
    everything: Rows | None

    @classmethod
    def of(cls, given: Rows, ranks: Ranks) -> Rows:
        """The union of what the processes were `given`. Copies of one data set count once."""
        if ranks.size == 1:
            return given
        if any(names != given.sample.columns for names in ranks.gather(given.sample.columns)):
            raise InputError("Every process's X must have the same columns, in the same order.")
        contents, orders = zip(*ranks.gather(given.fingerprint()), strict=True)
        if len(set(orders)) == len(set(contents)) == 1:
            return cls.of_copies(given, ranks)
        if len(set(contents)) < ranks.size:
            raise InputError(
                "Two processes were given the same rows, which would count twice. Give each its "
                "own, or give them all the same rows in the same order."
            )
        rows = sum(ranks.gather(len(given)))
        share, sample = len(given) / rows, given.sample
        most = min(WINDOW_ROWS, *ranks.gather(round(len(sample) / share)))
        samples = ranks.gather(sample.spread(max(1, round(most * share))).to("cpu"))
        return cls(given, share, rows, joined(samples)[0], ranks, None)

    @classmethod
    def of_copies(cls, given: Rows, ranks: Ranks) -> Rows:
        """Rows that every process was `given`, shared out."""
        if len(given) < 2 * ranks.size:
            return given
        own = given.mapped(lambda piece: piece[ranks.rank :: ranks.size])
        share = sum(map(len, own.pieces())) / len(given)
        return cls(own, share, len(given), given.sample, ranks, given)

    def __len__(self) -> int:
        return self.rows

    @property
    def sample(self) -> Data:
        return self.common

    @property
    def ranks(self) -> Ranks:
        return self.team

    def require_alike(self, reason: str) -> None:
        """Refuse shards whose inputs or targets plainly differ."""
        sample = self.own.spread(1024)
        ends = (sample.tensors[0], sample.y)
        levels = torch.stack([t.reshape(len(t), -1).double().mean(1).cpu() for t in ends], 1)
        every = self.team.gather(levels)
        spread, centre = torch.std_mean(torch.cat(every), 0)
        if any(
            ((p.mean(0) - centre).abs() > spread * (0.25 + 4 / len(p) ** 0.5)).any() for p in every
        ):
            raise InputError(f"The processes' rows are unlike, and {reason}. Deal them at random.")

    def pooled(self, estimate: Tensor) -> Tensor:
        return self.team.sum(estimate * self.share)

    def pieces(self) -> Iterator[Data]:
        return self.own.pieces()

    def shuffled(self, size: int, seed: int) -> Iterator[Data]:
        return self.own.shuffled(max(4, round(size * self.share)), seed)

    def mapped(self, change: Change) -> "Shards":
        everything = self.everything and self.everything.mapped(change)
        common = everything.sample if everything else change(self.common)
        return replace(self, own=self.own.mapped(change), common=common, everything=everything)

    def whole(self) -> Data:
        return self.everything.whole() if self.everything else super().whole()
