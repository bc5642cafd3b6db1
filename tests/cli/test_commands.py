import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dubiety import cli


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder; returns the exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["dubiety", *line.split()])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    size, kind = rng.uniform(0, 10, 80).round(2), rng.choice(["oak", "elm, tall"], 80)
    height = 3 * size + 20 * (kind == "oak") + rng.normal(size=80)
    tag = [f"{i:04}" for i in range(80)]
    frame = pd.DataFrame({"tag": tag, "size": size, "kind": kind, "height": height.round(1)})
    frame.to_csv(tmp_path / "trees.csv", index=False)
    return frame


FIT = "fit trees.csv --ignore tag --effort quick -o model.dub --target "


def test_regression_keeps_the_table_and_adds_error_bars(run, table, tmp_path):
    assert run(FIT + "height")[:2] == (0, "")
    code, out, _ = run("predict model.dub trees.csv --level 0.8")
    assert code == 0
    original = (tmp_path / "trees.csv").read_text().splitlines()
    assert all(
        new.startswith(old + ",") for new, old in zip(out.splitlines(), original, strict=True)
    )
    result = pd.read_csv(io.StringIO(out))
    assert list(result)[4:] == [
        "prediction",
        "std",
        "lower",
        "upper",
        "epistemic_std",
        "aleatoric_std",
        "unusual",
    ]
    assert (result["prediction"] - table["height"]).abs().mean() < 1
    assert 0.7 < table["height"].between(result["lower"], result["upper"]).mean() < 0.95


def test_classification(run, table, tmp_path):
    assert "classification" in run(FIT + "kind")[2]
    assert run("predict model.dub trees.csv -o out.csv")[:2] == (0, "")
    result = pd.read_csv(tmp_path / "out.csv")
    assert list(result)[4:] == [
        "prediction",
        "p_elm, tall",
        "p_oak",
        "entropy",
        "mutual_information",
        "unusual",
    ]
    assert (result["prediction"] == table["kind"]).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (FIT + "weight", "no column 'weight'"),
        (FIT + "height --ignore colour", "no column 'colour'"),
        (FIT + "height --method gibbs", "method must be"),
        (FIT + "height -o trees.csv", "also an input"),
        (FIT + "height -o absent/model.dub", "no folder"),
        ("fit absent.csv --target height -o model.dub", "No such file"),
        ("fit empty.csv --target height -o model.dub", "no rows"),
        ("fit blank.csv --target height -o model.dub", "'height'"),
        ("predict cut.dub trees.csv", "cut short"),
        ("predict model.dub blank.csv", "lacks columns that the model needs: 'kind'"),
        ("predict model.dub trees.csv --level 90", "between 0 and 1"),
    ],
)
def test_a_refusal_is_one_line_and_loses_nothing(run, table, tmp_path, line, message):
    run(FIT + "height --method map")
    (tmp_path / "cut.dub").write_bytes((tmp_path / "model.dub").read_bytes()[:-10])
    (tmp_path / "empty.csv").write_text("size,height\n")
    (tmp_path / "blank.csv").write_text("size,height\n1,\n2,\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "dubiety", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout
    assert "typer" in done.stderr
    assert "torch" not in done.stderr
