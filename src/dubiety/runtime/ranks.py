"""The processes that share one fit, through `torch.distributed`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from dubiety.errors import RankError

_Value = TypeVar("_Value")


@dataclass(eq=False)
class Ranks:
    """This process is number `rank` of `size`. Each of them must make the same calls, in order."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def sum(self, tensor: Tensor) -> Tensor:
        """The total over the processes. `tensor` may be overwritten."""
        if self.size > 1:
            tensor = tensor.contiguous()
            with _reaching():
                distributed.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: _Value) -> list[_Value]:
        """Each process's `value`, whose tensors should be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            with _reaching():
                distributed.all_gather_object(values, value, self.group)
        return values

    def first(self, value: _Value) -> _Value:
        """The first process's `value`."""
        values = [value if self.rank == 0 else None]
        if self.size > 1:
            with _reaching():
                distributed.broadcast_object_list(values, 0, self.group)
        return values[0]  # type: ignore[return-value]

    def cat(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Each process's `tensor`, end to end."""
        if self.size == 1:
            return tensor
        return torch.cat(self.gather(tensor.to("cpu", copy=True)), axis).to(tensor.device)


ALONE = Ranks()


@contextmanager
def joined(wanted: bool) -> Iterator[Ranks]:
    """The processes of the default group, if there is one and it is `wanted`.

    They get a group of their own. It closes with the block, so that an exception in one process
    becomes an error in the others, which would otherwise wait for it.
    """
    if not (wanted and distributed.is_available() and distributed.is_initialized()):
        yield ALONE
        return
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    with _reaching():
        distributed.barrier()  # fails at once if one is dead, where `new_group` would wait
        ranks.group = distributed.new_group(timeout=_timeout())
    try:
        yield ranks
    finally:
        distributed.destroy_process_group(ranks.group)
        ranks.group = None


def _timeout() -> timedelta | None:
    """The default group's, which a new group does not inherit and torch has no public call for."""
    world: Any = distributed.group.WORLD
    backends = (world._get_backend(device) for device in world._device_types)
    return next((b.options._timeout for b in backends if hasattr(b, "options")), None)


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"Another process of this fit has stopped, or cannot be reached. {error}"
        ) from error
