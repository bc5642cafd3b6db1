"""A model saved by a release opens, and predicts what it did when it was written."""

import json
from pathlib import Path

import numpy as np
import pytest
from released import cases

RECORDED = {
    path.with_name(f"{name}.dub"): values
    for path in sorted(Path(__file__).parent.glob("v*/expected.json"))
    for name, values in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_predicts_as_recorded(path):
    np.testing.assert_allclose(cases.predictions(path), RECORDED[path], rtol=2e-3, atol=1e-4)
