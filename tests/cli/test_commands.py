import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dubiety import cli
from dubiety.cli import inputs
from dubiety.tables import read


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
        ("predict model.dub trees.csv -o model.dub", "also an input"),
        ("predict model.dub trees.csv -o out.xlsx", "name a .csv"),
        ("report model.dub trees.csv -o ./trees.csv", "also an input"),
        ("suggest model.dub trees.csv -o trees.csv", "also an input"),
        ("evaluate trees.csv", "needs --target"),
        ("evaluate model.dub trees.csv --ignore size", "fixed by the model"),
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


QUICK = " --effort quick --method map"


def test_rows_without_a_target_are_skipped_and_counted(run, table, tmp_path):
    table.assign(height=table["height"].mask(table.index < 7, -200).mask(table.index < 3)).to_csv(
        tmp_path / "trees.csv", index=False
    )
    assert "--missing -200" in run(FIT + "Height" + QUICK)[2]
    facts = json.loads(run(FIT + "height --missing -200 --json" + QUICK)[1])
    assert (facts["task"], facts["rows"], facts["skipped"]) == ("regression", 73, 7)


def test_the_task_is_inferred_and_can_be_overridden(run, table, tmp_path):
    table.assign(grade=table.index % 3, sold=table.index % 2).to_csv(tmp_path / "trees.csv")
    for ending, task in [
        ("sold", "classification"),
        ("grade", "regression"),
        ("grade --task classification", "classification"),
    ]:
        assert f"Fitted a {task}" in run(FIT + ending + QUICK)[2]


def test_thresholds_flags_calibration_and_other_formats(run, table, tmp_path):
    for name, rows in {"trees": table[:50], "held": table[50:]}.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    run(FIT + "height")
    (tmp_path / "new.csv").write_text("note,KIND,size\n=1+1,oak,9\n,oak,1\n,ash,70\n")
    _, out, err = run("predict model.dub new.csv --above 35 --below 35 --json")
    tall, short, odd = json.loads(out)
    assert tall["p_above_35"] > 0.99 < short["p_below_35"]
    assert (tall["note"], tall["unusual"]) == ("=1+1", "")
    assert odd["unusual"] == "size is outside the training range; kind has an unseen label"
    assert "1 row(s) are unlike" in err
    assert "\n'=1+1,oak,9," in run("predict model.dub new.csv")[1]
    assert run("predict model.dub held.csv --calibrate held.csv --level 0.8 -o out.parquet")[0] == 0
    result = pd.read_parquet(tmp_path / "out.parquet")
    assert result["height"].astype(float).between(result["lower"], result["upper"]).sum() == 25
    assert "Calibrate on new ones" in run("predict model.dub new.csv --calibrate trees.csv")[2]


def test_a_file_without_a_header_may_lack_the_target(run, table, tmp_path):
    columns = table[["height", "size", "kind"]]
    columns.to_csv(tmp_path / "all.csv", index=False, header=False)
    columns.iloc[:, 1:].to_csv(tmp_path / "new.csv", index=False, header=False)
    run("fit all.csv --target 1 -o model.dub" + QUICK)
    whole, part = (
        pd.read_csv(io.StringIO(run(f"predict model.dub {n}.csv")[1])) for n in ("all", "new")
    )
    assert whole["prediction"].equals(part["prediction"])


def test_batches_give_one_result_and_one_reading(run, table, tmp_path, monkeypatch):
    table.assign(day=pd.date_range("2024-01-01", periods=80)).to_csv(
        tmp_path / "trees.csv", index=False, date_format="%d/%m/%Y"
    )
    run(FIT + "height" + QUICK)
    whole = run("predict model.dub trees.csv")[1]
    monkeypatch.setattr(read, "_BATCH_CELLS", 10)
    monkeypatch.setattr(read, "LEAST_ROWS", 3)
    assert run("predict model.dub trees.csv")[1] == whole
    lines = [f"1,oak,01/{day:02}/2024\n" for day in range(1, 20)]
    (tmp_path / "new.csv").write_text("size,kind,day\n" + "".join(lines))
    assert "'01/13/2024' in row 13" in run("predict model.dub new.csv -o out.csv")[2]
    assert not (tmp_path / "out.csv").exists()


def test_a_model_is_never_scored_on_its_own_rows(run, table, tmp_path):
    table[:60].to_csv(tmp_path / "trees.csv", index=False)
    table[60:].to_csv(tmp_path / "new.csv", index=False)
    run(FIT + "height" + QUICK)
    own, new, both = (
        json.loads(run(f"evaluate {files} --json")[1])
        for files in (
            "model.dub trees.csv",
            "model.dub new.csv",
            "trees.csv --test new.csv --target height --ignore tag" + QUICK,
        )
    )
    assert own["scored_on"] == "60 rows, by 5-fold cross-validation"
    assert new["scored_on"] == "20 rows that the model was not fitted to"
    assert new["scores"]["dubiety"] == both["scores"]["dubiety"]
    assert both["scores"]["linear model"]["rmse"] < 0.2 * both["scores"]["no inputs"]["rmse"]


def test_compare_scores_in_the_targets_own_units(run, table, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.3, 80)
    table.assign(height=np.exp(5 + table["size"] / 2 + noise)).to_csv(tmp_path / "trees.csv")
    line = "compare trees.csv --target height --ignore tag --effort quick --hidden none --hidden 4"
    found = json.loads(run(line + " --json")[1])
    assert set(found["candidates"]) == {"laplace/none", "laplace/4"}
    truth = -(5 + table["size"].mean() / 2) - np.log(0.3 * np.sqrt(2 * np.pi * np.e))
    best = found["candidates"][found["best"]]
    assert best["log_likelihood"] == pytest.approx(truth, abs=1)
    assert [best["log_evidence"] / 64, best["loo"]] == pytest.approx([truth, truth], abs=0.5)


def test_suggest_skips_labelled_rows_and_report_writes_a_page(run, table, tmp_path):
    table.assign(height=table["height"].mask(table["size"] > 6)).to_csv(
        tmp_path / "trees.csv", index=False
    )
    run(FIT + "height")
    chosen = json.loads(run("suggest model.dub trees.csv -n 3 --goal maximize --json")[1])
    assert [row["rank"] for row in chosen] == [1, 2, 3]
    assert all(table["size"][row["row"] - 1] == float(row["size"]) > 6 for row in chosen)
    assert chosen[0]["kind"] == "oak"
    assert run("report model.dub trees.csv --folds 1")[:2] == (0, "")
    assert "Predicting height" in (tmp_path / "report.html").read_text("utf-8")


def test_columns_with_a_role_are_read_for_the_rows_with_a_target(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "x;w;open;site;day;y\n1;0,5;yes;a;13/01/1970;1\n2;;;;;\n3;2;no;b;02/01/1970;4\n4;1;no;a;03/01/1970;2\n"
    )
    named = {"target": "y", "weight": "W", "censored": "open", "group": "site", "time": "day"}
    data = inputs.for_fitting(path, named)
    assert list(data.X.columns) == ["x", "day"]
    assert {role: values.tolist() for role, values in data.roles.items()} == {
        "weight": [0.5, 2, 1],
        "censored": [True, False, False],
        "group": ["a", "b", "a"],
        "time": [12, 1, 2],
    }
    model = inputs.new_model(data, {"method": "map", "effort": "quick"}).fit(data.X, data.y)
    assert list(inputs.for_model(path, model, {}).roles) == ["weight", "censored"]


def test_every_command_names_the_columns_that_are_left_out(run, table):
    options = " --target height --effort quick"
    for line in [
        "fit trees.csv -o model.dub --method laplace --hidden 2" + options,
        "predict model.dub trees.csv",
        "suggest model.dub trees.csv",
        "evaluate model.dub trees.csv --folds 2",
        "evaluate trees.csv --folds 2 --method map" + options,
        "compare trees.csv --hidden none --hidden 2" + options,
    ]:
        code, _, err = run(line)
        assert (code, err.count("Left out 'tag'")) == (0, 1), line


def test_a_target_is_read_as_the_models_own_was(run, table, tmp_path):
    def priced(name, spell):
        table.assign(height=[spell(v) for v in table["height"]]).to_csv(
            tmp_path / name, index=False
        )
        return tmp_path / name

    priced("trees.csv", "${}K".format)
    run(FIT + "height" + QUICK)
    model = inputs.load_model(tmp_path / "model.dub", {})
    later = inputs.for_model(priced("new.csv", lambda v: f"${v / 1000:.4f}M"), model, {})
    np.testing.assert_allclose(later.y, 1000 * table["height"])
    priced("new.csv", "€{}K".format)
    assert "should hold numbers in $" in run("evaluate model.dub new.csv")[2]


def test_a_code_in_the_target_can_be_kept(run, table, tmp_path):
    table.assign(height=table["height"].mask(table.index < 5, -99.99)).to_csv(
        tmp_path / "trees.csv", index=False
    )
    code, _, err = run(FIT + "height" + QUICK)
    assert (code, "--missing -99.99" in err, "--keep -99.99" in err) == (1, True, True)
    assert json.loads(run(FIT + "height --keep -99.99 --json" + QUICK)[1])["rows"] == 80


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_one_line(run, table, tmp_path, monkeypatch):
    run(FIT + "height" + QUICK)
    (tmp_path / "full.parquet").symlink_to("/dev/full")
    results = [run(f"predict model.dub trees.csv -o {n}") for n in ("/dev/full", "full.parquet")]
    for line in ("predict model.dub trees.csv", FIT + "height --json" + QUICK):
        with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", full)
            results.append(run(line))
    for code, _, err in results:
        assert (code, err.count("\n"), "No space left" in err) == (1, 1, True)


def test_each_rows_exposure_scales_its_prediction(run, table, tmp_path):
    years = np.random.default_rng(1).uniform(1, 3, 80).round(2)
    table = table.assign(years=years, height=(table["height"] + 9) * years)
    table[:50].to_csv(tmp_path / "trees.csv", index=False)
    table[50:].to_csv(tmp_path / "held.csv", index=False)
    data = inputs.for_fitting(tmp_path / "trees.csv", {"target": "height", "exposure": "years"})
    model = inputs.new_model(data, {"method": "laplace", "hidden": "4", "effort": "quick"})
    model.fit(data.X, data.y, exposure=data.roles["exposure"]).save(tmp_path / "model.dub")
    (tmp_path / "new.csv").write_text("size,kind,Years\n5,oak,1\n5,oak,4\n")
    for line in ("predict", "predict --calibrate held.csv", "suggest -n 2"):
        found = json.loads(run(f"{line} model.dub new.csv --json")[1])
        one, four = sorted(found, key=lambda row: row["Years"])
        assert four["prediction"] == pytest.approx(4 * one["prediction"])
    (tmp_path / "new.csv").write_text("size,kind\n5,oak\n")
    assert "lacks the column 'years'" in run("predict model.dub new.csv")[2]
