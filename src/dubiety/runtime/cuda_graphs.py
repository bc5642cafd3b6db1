"""CUDA graphs: a small network's step is nearly all launch overhead, which a replay avoids."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Calls with the same shapes before one is recorded, and the most shapes that are.
_PATIENCE, _MOST_GRAPHS = 8, 6
_RECORDING = threading.Lock()


class Replayed:
    """Calls functions of CUDA tensors that have no side effects, and never wait for the device."""

    def __init__(self) -> None:
        self._calls: Counter[Any] = Counter()
        self._graphs: dict[Any, tuple[Any, list[Tensor], tuple[Tensor, ...]]] = {}

    def __call__(
        self, function: Callable[..., tuple[Tensor, ...]], *arguments: Tensor, key: Any = None
    ) -> tuple[Tensor, ...]:
        """``function(*arguments)``. Calls with the same `key` must have the same function."""
        key = (key, *(argument.shape for argument in arguments))
        if torch.cuda.is_current_stream_capturing():  # this is part of a larger graph
            return function(*arguments)
        if key not in self._graphs:
            self._calls[key] += 1
            if self._calls[key] <= _PATIENCE or len(self._graphs) >= _MOST_GRAPHS:
                return function(*arguments)
            self._graphs[key] = _record(function, [argument.clone() for argument in arguments])
        graph, inputs, outputs = self._graphs[key]
        for place, argument in zip(inputs, arguments, strict=True):
            place.copy_(argument)
        graph.replay()
        return tuple(output.clone() for output in outputs)


def _record(function: Any, inputs: list[Tensor]) -> tuple[Any, list[Tensor], tuple[Tensor, ...]]:
    with _RECORDING, torch.cuda.device(inputs[0].device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # `torch.cuda.graph` would also empty every cache
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
    return graph, inputs, outputs
