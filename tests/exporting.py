"""Running a posterior's module as it is, after `torch.export`, and in ONNX Runtime."""

from unittest import mock

import pytest
import torch

from dubiety import data


def _example(args):
    """Two rows of each argument, and their first axes as one dimension of any size."""
    few = tuple(data.each(lambda part: part[:2].clone(), x) for x in args)
    rows = torch.export.Dim("rows")
    return few, tuple(data.each(lambda _: {0: rows}, x) for x in few)


def eager(module, *args):
    return module


def untraced(module, *args):
    """The formulas that an export records, without the minute that recording them can take."""

    def run(*given):
        with mock.patch("torch.compiler.is_exporting", return_value=True):
            return module(*given)

    return run


def exported(module, *args):
    few, shapes = _example(args)
    return torch.export.export(module, few, dynamic_shapes=shapes).module()


def in_onnx(module, *args):
    runtime = pytest.importorskip("onnxruntime")
    few, shapes = _example(args)
    program = torch.onnx.export(torch.export.export(module, few, dynamic_shapes=shapes))
    session, names = runtime.InferenceSession(program.model_proto.SerializeToString()), module(*few)

    def run(*given):
        parts = [part.numpy() for x in given for part in data.parts(x)]
        feed = {own.name: part for own, part in zip(session.get_inputs(), parts, strict=True)}
        return dict(zip(names, map(torch.from_numpy, session.run(None, feed)), strict=True))

    return run


QUICK = [eager, untraced]
WAYS = [*QUICK, pytest.param(in_onnx, marks=pytest.mark.slow)]


def assert_predicts(found, predictive, level=0.9):
    """To 0.1% of a standard deviation, or to 1e-4 of a probability."""
    if predictive.is_classification:
        names, unit = ["probs", "entropy", "mutual_information"], 0.1
        expected = {name: getattr(predictive, name) for name in names}
    else:
        names, unit = ["mean", "std", "epistemic_std", "aleatoric_std"], predictive.std
        expected = {name: getattr(predictive, name) for name in names}
        if level:
            expected["lower"], expected["upper"] = predictive.interval(level)
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        assert ((found[name] - value).abs() / unit).max() < 1e-3, name
