"""Signs of zeroed blocks in a file of version 1, which has no checksum.

Each is something that no fit could have written. The network's own weights are checked later,
by its fingerprint.
"""

from torch import Tensor

from dubiety.runtime.schema.nodes import Node

# A draw with so many exact zeros, where another of its chain has none, was not sampled.
_ZEROS = 32
# Fields whose every value is a standard deviation or a variance.
_POSITIVE = {"Affine": ["scale"], "Calibration": ["unit", "precision"]}


def checked(node: Node) -> Node:
    """`node`, unless it is plainly damaged."""
    fields = node.fields
    if node.tag == "MarkovChains" and _has_gap(fields["states"]):
        raise ValueError("some of its draws are zeroed")
    for name in _POSITIVE.get(node.tag, []):
        if not (fields[name] > 0).all():
            raise ValueError(f"{node.tag}.{name} is not positive")
    return node


def _has_gap(states: Tensor) -> bool:
    zero = states == 0  # (draws, chains, weights)
    return bool(((zero & ~zero.all(0)).sum(2) >= _ZEROS).any())
