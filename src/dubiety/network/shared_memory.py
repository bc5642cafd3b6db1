"""Keeping a private module apart from the user's, whose parameters' memory it starts by sharing."""

import zlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from dubiety.errors import InputError

# Fixed weights are copied up to this size. Beyond it they stay shared, and are watched.
_COPY_BYTES = 1 << 30
# So many words make one sum. It is odd, so that negating all of them changes the sum.
_BLOCK = 251


class SharedMemory:
    """The `tensors` whose memory is still the user's, who may go on training the original."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._checksums: list[int] = []
        self._versions: list[int] = []

    def separate(self, random: Collection[Tensor]) -> None:
        """Copy the `random` tensors, and the others too unless they are large."""
        self.require_unchanged()
        chosen = set(map(id, random))
        fixed = [tensor for tensor in self._tensors if id(tensor) not in chosen]
        is_large = sum(tensor.nbytes for tensor in fixed) > _COPY_BYTES
        for tensor in [*random, *([] if is_large else fixed)]:
            tensor.data = tensor.data.clone()
        self._tensors = fixed if is_large else []
        self._checksums, self._versions = self._contents(), self._writes()

    def require_unchanged(self, *, quickly: bool = False) -> None:
        """Refuse weights that have changed; if `quickly`, only by writes that autograd counts."""
        if not self._checksums or (quickly and self._versions == self._writes()):
            return
        if self._checksums != self._contents():
            raise InputError(
                "The network's weights have changed since the fit, and the posterior shares them, "
                f"as they take over {_COPY_BYTES / 2**30:g} GiB. Restore them, or fit a "
                "copy.deepcopy of a network that will be trained further."
            )
        self._versions = self._writes()

    def _writes(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self._tensors]

    def _contents(self) -> list[int]:
        """Checksums that cost one read of the memory, on its own device."""
        checksums = []
        for tensor in self._tensors:
            raw = tensor.detach().reshape(-1).view(torch.uint8)
            aligned = raw.storage_offset() % 4 == 0
            words = raw[: len(raw) - len(raw) % (4 * _BLOCK)]
            blocks = (words.view(torch.int32) if aligned else words).view(-1, _BLOCK)
            sums = blocks.sum(1, dtype=torch.int32).view(torch.uint8)
            checksums.append(zlib.crc32(torch.cat([sums, raw[len(words) :]]).cpu().numpy().data))
        return checksums
