"""An encoder for programs that have no parser: columns as three plain matrices."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dubiety.tables import cells
from dubiety.tables.columns import Category, Number
from dubiety.tables.conventions import numbers_in
from dubiety.tables.encode import Encoder


class RawInputs(nn.Module):
    """The network's inputs, from `numbers`, `labels` and `dates`, whose columns `layout` lists.

    Numbers and dates (days since 1970) are float64, with NaN or one of the model's codes for a
    gap. Labels are indices, and any other integer is an unseen label. A column of yes or no is
    among the labels, with 1 and 0.
    """

    order: Tensor
    codes: Tensor
    sizes: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.inputs = encoder.inputs
        own = [column for column in encoder.columns if isinstance(column, Number)]
        self.categories = [column for column in encoder.columns if isinstance(column, Category)]
        self.dates = [column for column in own if column.notation.type == "date"]
        self.truths = [column for column in own if column.notation.type == "boolean"]
        self.numbers = [c for c in own if c.notation.type not in ("date", "boolean")]
        self._blanks = [*encoder.spelling["missing"], *_spellings(sorted(cells.BLANKS))]
        given = {c.name: i for i, c in enumerate([*self.numbers, *self.dates, *self.truths])}
        missing = numbers_in(encoder.spelling["missing"])
        codes = [[*c.codes, *missing] if c.notation.type == "number" else [] for c in own]
        most = max(map(len, codes), default=0)
        padded = [each + [math.nan] * (most - len(each)) for each in codes]
        sizes = [len(column.levels) for column in self.categories] + [2] * len(self.truths)
        self.register_buffer("order", torch.tensor([given[c.name] for c in own], dtype=torch.long))
        self.register_buffer(
            "codes", torch.tensor(padded, dtype=torch.float64).view(len(own), most)
        )
        self.register_buffer("sizes", torch.tensor(sizes, dtype=torch.long))

    @property
    def layout(self) -> dict[str, Any]:
        """Each matrix's columns, in order; each label's index; and what each number is."""
        truths = {text: cells.truth(text) for text in [*_spellings(list(cells.TRUTHS)), "0", "1"]}
        indices = {column.name: self._indices(column) for column in self.categories}
        indices |= {c.name: {text: int(v or 0) for text, v in truths.items()} for c in self.truths}
        return {
            "numbers": [column.name for column in self.numbers],
            "labels": indices,
            "dates": [column.name for column in self.dates],
            "units": {c.name: c.notation.unit or c.kind for c in self.numbers},
        }

    def forward(self, numbers: Tensor, labels: Tensor, dates: Tensor) -> Tensor:
        labels = labels.masked_fill((labels < 0) | (labels >= self.sizes), -1)
        truths = labels[:, len(self.categories) :].double()
        values = torch.cat([numbers, dates, truths.masked_fill(truths < 0, math.nan)], 1)
        values = values.index_select(1, self.order)
        for code in self.codes.T:
            coded = (values == code) | (values == code.float().double())
            values = values.masked_fill(coded, math.nan)
        return torch.as_tensor(self.inputs(values, labels[:, : len(self.categories)]))

    def _indices(self, column: Category) -> dict[str, int]:
        """The levels, and the spellings of a gap if that is one of them."""
        indices = {level: place for place, level in enumerate(column.levels)}
        if "" in indices and "blanks" in column.folds:
            return indices | {text: indices.get(text, indices[""]) for text in self._blanks}
        return indices


def _spellings(words: list[str]) -> list[str]:
    return [change(word) for word in words for change in (str.lower, str.upper, str.capitalize)]
