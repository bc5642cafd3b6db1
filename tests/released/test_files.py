"""A model saved by a release opens, and predicts what it did when it was written."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors
from released import cases

from dubiety.runtime.migrations import MIGRATIONS

FILES = sorted(Path(__file__).parent.glob("v*/*.dub"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_predicts_as_recorded(path):
    model, X, y = cases.opened(path)
    expected = cases.records(path.with_name("expected.json"))[path.stem]
    np.testing.assert_allclose(cases.predictions(model, X), expected, rtol=2e-3, atol=1e-4)
    found = cases.details(model, X, y)
    for name, values in cases.records(path.with_name("details.json"))[path.stem].items():
        np.testing.assert_allclose(found[name], values, rtol=2e-3, atol=1e-3, err_msg=name)


def test_every_case_has_a_file():
    assert {path.stem for path in FILES} == {*cases.TABLES, *cases.NETWORKS}


def test_every_class_of_version_1_is_in_a_file():
    stored = set()
    for path in Path(__file__).parent.glob("v1/*.dub"):
        with safetensors.safe_open(path, "pt") as file:
            stored.update(re.findall(r'"class": "(\w+)"', file.metadata()["dubiety"]))
    assert stored == set(MIGRATIONS[1])
