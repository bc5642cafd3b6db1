"""Which curvature to measure, and what each would cost."""

import math
from dataclasses import dataclass

from dubiety.model.joint import Model
from dubiety.network.jacobians.layers import WeightBlock
from dubiety.network.jacobians.partition import partition
from dubiety.runtime import budget

STRUCTURES = ("auto", "diagonal", "kronecker", "full")

# The widest Kronecker factors that are diagonalised; beyond these, a factor is a diagonal.
_UNITS, _COLUMNS = 2048, 5000
# For "auto" to take the full curvature: its multiply-adds, and the bytes of one copy.
_FULL_WORK, _FULL_BYTES = 2e10, 256 << 20
# With at most this many weights or rows, any curvature is cheap.
SMALL = 200
# Directions over all rows, and backward passes, that estimate a curvature well enough.
_DIRECTIONS, _PASSES = 8192, 256
# A large network gets fewer directions: at most so many multiply-adds, or else one for each row.
_PROBE_WORK = 2e10


def dense_sides(block: WeightBlock) -> tuple[bool, bool]:
    """Whether a layer's factors, for units and for columns, are whole matrices."""
    return block.shape[1] <= _UNITS, block.shape[2] <= _COLUMNS


@dataclass(frozen=True)
class Scheme:
    """How a model's curvature is measured."""

    structure: str
    blocks: list[WeightBlock]
    probes: int  # backward passes for each row; exact if there is one for each output
    rows_per_pass: int  # for tensors outside layers; exact if 1
    skips_rows: bool  # whether rows with little curvature are sampled
    description: str

    @classmethod
    def for_model(cls, model: Model, structure: str, probes: int | None, effort: float) -> "Scheme":
        """The scheme for the user's choices. One that cannot fit in memory is refused."""
        size, rows = model.network.size, len(model.data)
        outputs = math.prod(model.network.output_shape)
        if structure == "full":
            budget.require(
                5 * _full_bytes(size, rows * outputs),  # with its factorisation
                f"The full curvature of {size:,} weights on {rows:,} rows",
                "Use structure='kronecker' or parameters='last_layer'.",
            )
        blocks, text = partition(model.network, model.data.sample.x), " Gauss-Newton"
        if structure == "auto":
            structure = _richest(model, blocks, effort)
            text += ", the richest that fits the budget"
        if structure == "full":
            if rows * outputs < size:
                text += "; held in function space, as rows are few"
            return cls(structure, blocks, outputs, 1, False, structure + text)
        if structure == "kronecker":
            remedy = "Use structure='diagonal' or parameters='last_layer'."
            budget.require(_factor_bytes(blocks), "The Kronecker factors", remedy)
        directions = min(_DIRECTIONS, _PROBE_WORK / model.network.work_per_row)
        count = min(outputs, probes or math.ceil(directions * effort / rows))
        few = probes or rows * count <= 4 * _PASSES * effort
        rows_per_pass = 1 if few else max(2, math.ceil(rows / (_PASSES * effort)))
        deep = not all(block.final for block in blocks)
        uneven = not model.likelihood.outputs_are_means
        skips_rows = deep and uneven and not probes and rows > _DIRECTIONS * effort
        if deep and count < outputs:
            text += f"; {count:,} random direction(s) a row stand for the {outputs:,} outputs"
        if skips_rows:
            text += "; rows with little curvature are sampled"
        return cls(structure, blocks, count, rows_per_pass, skips_rows, structure + text)

    @property
    def is_output_layer(self) -> bool:
        """Whether that layer alone is random, and has factors or a diagonal."""
        return self.structure != "full" and all(block.final for block in self.blocks)

    def notes(self) -> dict[str, str]:
        """Lines for a posterior's summary."""
        notes = {"curvature": self.description}
        if self.structure == "kronecker":
            if names := [block.names[0] for block in self.blocks if not block.is_layer]:
                notes["diagonal blocks"] = _listed(names)
            if names := [b.names[0] for b in self.blocks if b.is_layer and not all(dense_sides(b))]:
                notes["diagonal factors"] = "on the wide side of " + _listed(names)
        return notes


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"


def _richest(model: Model, blocks: list[WeightBlock], effort: float) -> str:
    network, outputs = model.network, math.prod(model.network.output_shape)
    size, rank = network.size, len(model.data) * outputs
    # Each row and output takes a backward pass, and for a tensor outside a layer one of its own.
    passes = 100 * network.values_per_row
    if not all(block.is_layer for block in blocks):
        passes += 5_000_000 + 20 * size
    work = rank * (size * min(rank, size) + passes)
    affordable = work <= _FULL_WORK * max(1, effort) and _full_bytes(size, rank) <= _FULL_BYTES
    if blocks[0].final and len(blocks) == 1:
        # Its Kronecker factors are nearly exact, and cost much less than the network's own pass.
        affordable &= outputs == blocks[0].shape[1] and (size <= SMALL or not model.pretrained)
    if affordable:
        return "full"
    return "kronecker" if _factor_bytes(blocks) <= budget.LIMIT_BYTES else "diagonal"


def _full_bytes(size: int, rank: int) -> int:
    return 8 * size * min(rank, size)


def _factor_bytes(blocks: list[WeightBlock]) -> int:
    """Of the factors and their bases, with room to work."""
    return sum(
        16 * block.shape[0] * width**2
        for block in blocks
        for width, whole in zip(block.shape[1:], dense_sides(block), strict=True)
        if whole and block.is_layer
    )
