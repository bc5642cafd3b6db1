"""A fitted estimator as an ONNX file, which predicts without Python or dubiety."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubiety.errors import BudgetError, InputError, NumericalError
from dubiety.estimators import BayesianClassifier, BayesianEstimator
from dubiety.model.distributions.observation import Choices
from dubiety.runtime.files import PathLike, replacing
from dubiety.runtime.portable import portably
from dubiety.tables.raw import RawInputs

INPUTS = ("numbers", "labels", "dates")
_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
_OPSET, _MOST_BYTES = 18, 2_000_000_000  # protobuf's limit is 2 GiB
# The rows that a new file is tried on, and the error allowed: in deviations or in probability.
_TRIALS, _TOLERANCE = 8, 0.01


class TableModule(nn.Module):
    """`model`'s predictions, from the matrices of `RawInputs`. An exposure is the last number."""

    def __init__(self, model: BayesianEstimator, level: float) -> None:
        super().__init__()
        fitted, classifies = model.fitted_, isinstance(model, BayesianClassifier)
        self.inputs, self.exposed = RawInputs(model.encoder_), fitted.exposure
        self.predict = model.posterior_.to_module(level)
        self.predict.dtype, self.predict.binary = torch.float64, False
        if classifies:
            self.predict.through = lambda family: Choices(family.log_probs)
        elif fitted.targets.logs:
            self.predict.through = fitted.targets.logs.family
        origin, self.about = model.encoder_.origin, self.inputs.layout
        if self.exposed:
            self.about["numbers"].append(origin.get("exposure", "exposure"))
        self.about["targets"] = [origin["target"]] if "target" in origin else fitted.targets.names
        self.about |= {"classes": fitted.targets.classes} if classifies else {"level": level}
        self.eval()

    def forward(self, numbers: Tensor, labels: Tensor, dates: Tensor) -> dict[str, Tensor]:
        with portably():
            x = self.inputs(numbers[:, : len(self.inputs.numbers)], labels, dates)
        return dict(self.predict(x, numbers[:, -1] if self.exposed else None))

    def made_up(self, rows: int) -> tuple[Tensor, ...]:
        """Arguments within the training ranges."""
        rng, inputs = np.random.default_rng(0), self.inputs

        def within(ranges: list[tuple[float, float]]) -> np.ndarray:
            low, high = np.reshape(ranges, (-1, 2)).T
            share = rng.random((rows, len(ranges)))
            return np.asarray(low * (1 - share) + high * share)

        numbers = within([(c.low, c.high) for c in inputs.numbers] + [(0.5, 1)] * self.exposed)
        labels = within([(0, size) for size in inputs.sizes.tolist()]).astype(np.int64)
        dates = within([(column.low, column.high) for column in inputs.dates])
        return tuple(map(torch.from_numpy, (numbers, labels, dates)))


def export(model: BayesianEstimator, path: PathLike, level: float = 0.9) -> dict[str, Any]:
    """Write `model`, with intervals at `level`. Returns the metadata, which is JSON in the file."""
    if absent := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise InputError(f"Export needs {', '.join(absent)}: pip install 'dubiety[onnx]'.")
    module = TableModule(model, level)
    if (size := sum(tensor.nbytes for tensor in module.state_dict().values())) > _MOST_BYTES:
        raise BudgetError(
            f"The model takes {size / 1e9:.1f} GB, and an ONNX file holds 2. Use fewer draws or "
            "narrower hidden layers."
        )
    arguments = module.made_up(_TRIALS)
    expected, rows = module(*arguments), torch.export.Dim("rows")
    with _quiet():
        program = torch.onnx.export(
            module,
            arguments,
            input_names=INPUTS,
            dynamic_shapes=[{0: rows}] * len(INPUTS),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    graph, about = program.model.graph, module.about | {"outputs": list(expected)}
    for value in (value for node in graph for value in node.outputs):
        value.name = f"_{value.name}"  # an inner one may be called mean
    for value, name in zip(graph.outputs, expected, strict=True):
        value.name = name
    for part in (graph, *graph, *graph.inputs, *graph.outputs, *graph.initializers.values()):
        part.metadata_props.clear()  # stack traces, which name the files of this machine
    program.model.metadata_props.update({k: json.dumps(v, default=str) for k, v in about.items()})
    content = program.model_proto.SerializeToString()
    _require_agreement(content, arguments, expected)
    with replacing(path) as draft:
        draft.write_bytes(content)
    return about


def _require_agreement(
    content: bytes, arguments: tuple[Tensor, ...], expected: dict[str, Tensor]
) -> None:
    """The exporter rewrites the graph, and some of its rewrites change values."""
    import onnxruntime

    feed = {name: matrix.numpy() for name, matrix in zip(INPUTS, arguments, strict=True)}
    found = onnxruntime.InferenceSession(content).run(list(expected), feed)
    for (name, value), own in zip(expected.items(), found, strict=True):
        allowed = _TOLERANCE * expected.get("std", 1) + 1e-9 * value.abs()
        if not ((torch.from_numpy(own) - value).abs() <= allowed).all():
            raise NumericalError(
                f"In ONNX Runtime, the exported {name} differs from the model's, so no file was "
                "written. Upgrade torch, onnxscript and onnxruntime."
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals and on libraries that are not installed."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
