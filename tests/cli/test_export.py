"""`dubiety export`, and the manual's recipe for its file."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import dubiety
from dubiety.analysis import export
from dubiety.cli import app
from dubiety.errors import NumericalError

ROOT = Path(__file__).parents[2]
RECIPE = re.search(r"^```py\n(.*?)^```", (ROOT / "docs/deployment.md").read_text(), re.S | re.M)[1]
# Any import but of the standard library, NumPy and ONNX Runtime fails.
BARE = """
import sys
class Only:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "onnxruntime"}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Only())
"""
FITS = {
    "amounts": "--target claim --exposure years",
    "grid": "--target stars",
    "student": "--target price --likelihood student_t --method vi",
    "counts": "--target visits --likelihood negative_binomial --exposure years",
    "classes": "--target kind",
    "ordinal": "--target stars --task classification --likelihood ordinal",
    "binary": "--target sold --likelihood bernoulli",
}


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def tables(rows, seed):
    rng = np.random.default_rng(seed)
    size, gap = rng.normal(size=rows), rng.random((4, rows)) < 0.1
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**8, rows), "s")
    years, signal = rng.uniform(0.2, 2, rows), size + 0.5 * rng.normal(size=rows)
    inputs = {
        "size": size,
        "town": np.where(gap[0], "NA", rng.choice(["Hull", "York", "Köln"], rows)),
        "wealth": np.exp(4 * rng.normal(size=rows)),
        "when": when.where(~gap[1]),
        "age": np.where(gap[2], -999, rng.integers(20, 80, rows)),
        "garden": np.where(gap[3], "", rng.choice(["Yes", "no"], rows)),
        "store_id": rng.integers(0, 6, rows),
        "years": years,
    }
    targets = {
        "claim": (rng.random(rows) < years / 3) * np.exp(6 + signal),
        "stars": (3 + signal).round().clip(1, 5),
        "price": 1e7 + signal,
        "visits": rng.poisson(years * np.exp(2 + signal)),
        "kind": np.array(["low", "mid", "high"])[np.digitize(signal, [-0.5, 0.5])],
        "sold": signal > 0,
    }
    return pd.DataFrame(inputs), pd.DataFrame(targets)


@pytest.fixture
def fitted(tmp_path, monkeypatch):
    """Fits model.dub, beside new.csv, which has what the fit never saw."""
    monkeypatch.chdir(tmp_path)

    def fit(options):
        X, y = tables(400, 0)
        X.join(y[options.split()[1]]).to_csv("old.csv", index=False)
        new = tables(200, 1)[0]
        new.loc[0, ["town", "store_id", "size"]] = ["Leeds", 99, np.nan]
        new.loc[1, ["size", "wealth"]] = [12.0, 1e15]
        new.to_csv("new.csv", index=False)
        run(f"fit old.csv --effort quick -o model.dub {options}")

    return fit


def assert_as_the_command(result, classes):
    run("predict model.dub new.csv --level 0.8 -o expected.parquet")
    expected = pd.read_parquet("expected.parquet").rename(columns={"prediction": "mean"})
    if classes:
        probs = expected[[f"p_{label}" for label in classes]]
        np.testing.assert_allclose(result["probs"], probs, rtol=0, atol=1e-5)
        return
    for name in ("mean", "std", "epistemic_std", "aleatoric_std", "lower", "upper"):
        assert ((result[name] - expected[name]).abs() / expected["std"]).max() < 1e-3, name


@pytest.mark.slow
@pytest.mark.parametrize("kind", FITS)
def test_the_manuals_ten_lines_reproduce_predict(kind, fitted):
    assert len(list(filter(None, RECIPE.splitlines()))) <= 10
    fitted(FITS[kind])
    run("export model.dub -o model.onnx --level 0.8")
    ending = "np.savez('result', **result); print(json.dumps(about))"
    about = json.loads(subprocess.check_output([sys.executable, "-c", BARE + RECIPE + ending]))
    assert_as_the_command(np.load("result.npz"), about.get("classes"))
    assert about["targets"] == [FITS[kind].split()[1]]
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize("kind", ["amounts", "ordinal"])
def test_the_recipe_feeds_the_module_that_is_exported(kind, fitted):
    fitted(FITS[kind] + " --method map --hidden 4")
    module = export.TableModule(dubiety.load("model.dub"), 0.8)
    names = {"about": module.about}
    exec("import csv, numpy as np\n" + "\n".join(RECIPE.splitlines()[4:-1]), names)
    result = module(**{name: torch.from_numpy(x) for name, x in names["feed"].items()})
    assert_as_the_command({k: v.numpy() for k, v in result.items()}, module.about.get("classes"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["skewed", "thorough"])
def test_a_released_model_is_exported(name, tmp_path):
    model = dubiety.load(ROOT / f"tests/released/v1/table-{name}.dub")
    export.export(model, tmp_path / "model.onnx")  # which tries the file against the module
    module = export.TableModule(model, 0.9)
    arguments = module.made_up(20)
    expected = model.predict_encoded(module.inputs(*arguments).numpy())
    assert (
        (module(*arguments)["upper"] - expected.interval()[1]) / expected.std
    ).abs().max() < 1e-3


@pytest.mark.slow
def test_a_graph_that_predicts_something_else_is_not_written(tmp_path, monkeypatch):
    model = dubiety.BayesianClassifier("map", 4).fit(np.arange(50.0)[:, None], np.arange(50) > 20)
    whole = torch.onnx.export

    def damaging(module, *args, **options):
        module.inputs.inputs.standardise.centre += 50
        return whole(module, *args, **options)

    monkeypatch.setattr(torch.onnx, "export", damaging)
    with pytest.raises(NumericalError, match="differs from the model's"):
        export.export(model, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("table-laplace", "-o m.onnx", "need a backward pass"),
        ("table-default", "-o m.onnx --level 90", "--level"),
        ("table-default", "-o m.dub", "also an input"),
        ("network-full", "-o m.onnx", "not a model of a table"),
    ],
)
def test_refusals(name, options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / f"tests/released/v1/{name}.dub", "m.dub")
    with pytest.raises(dubiety.DubietyError, match=cause):
        run(f"export m.dub {options}")
    assert [path.name for path in tmp_path.iterdir()] == ["m.dub"]


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(dubiety.DubietyError, match=r"needs onnxscript: pip install 'dubiety\[onnx"):
        export.export(dubiety.load(ROOT / "tests/released/v1/table-map.dub"), tmp_path / "m.onnx")
