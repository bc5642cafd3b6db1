"""Signs of zeroed blocks in a file of version 1, which has no checksum.

Each is something that no fit could have written. The network's own weights are checked later,
by its fingerprint.
"""

from torch import Tensor

from dubiety.runtime.migrations import Node

# Draws of a continuous quantity. They lack so many exact zeros, except where all draws have them.
_DRAWS = {"MarkovChains": "states", "Variational": "levels", "ColumnDropout": "levels"}
_ZEROS = 32
# Triangular factors of a covariance, whose diagonals have no zero.
_FACTORS = {"DenseCovariance": "root", "WoodburyCovariance": "cholesky", "Conditioned": "root"}
_SCALES = {"Affine": "scale", "Calibration": "unit"}


def checked(node: Node) -> Node:
    """`node`, unless it is plainly damaged."""
    tag, fields = node.tag, node.fields
    is_sparse_process = fields.get("slack") is not None  # its root is not triangular
    if (
        (tag in _DRAWS and _has_gap(fields[_DRAWS[tag]]))
        or (tag in _SCALES and not fields[_SCALES[tag]].all())
        or (tag in _FACTORS and not is_sparse_process and _is_singular(fields[_FACTORS[tag]]))
    ):
        raise ValueError(f"part of its {tag} is zeroed")
    return node


def _has_gap(draws: Tensor) -> bool:
    zero = draws == 0
    return int((zero & ~zero.all(0)).sum()) >= _ZEROS


def _is_singular(triangular: Tensor) -> bool:
    return not triangular.diagonal(0, -2, -1).all()
