"""`evaluate`, `report` and `compare`, on rows that are related, weighted or censored."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

import dubiety
from dubiety import cli

QUICK = " t.csv --target y --effort quick --hidden 16"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder; returns its JSON or, if it refuses, its remarks."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["dubiety", *line.split(), "--json"])
        with pytest.raises(SystemExit) as end:
            cli.main()
        out, remarks = capsys.readouterr()
        return remarks if end.value.code else json.loads(out)

    return run


def write(name="t.csv", **columns):
    pd.DataFrame(columns).to_csv(name, index=False)


def patients(slope=0.0, count=30, name="t.csv"):
    """Each has a level of their own, and three traits of which only `a` can tell anything."""
    rng = np.random.default_rng(0)
    who = np.arange(count).repeat(6)
    a, b, c, own = rng.normal(size=(count, 4))[who].T
    y = slope * a + own + 0.1 * rng.normal(size=len(who))
    write(name, patient=[f"p{i}" for i in who], a=a, b=b, c=c, y=y)


def test_a_model_that_only_remembers_patients_does_not_pass(run):
    patients()
    found = run("evaluate" + QUICK + " --folds 2 --ignore patient")
    assert found["scores"]["dubiety"]["rmse"] < 0.8 * found["scores"]["no inputs"]["rmse"]
    assert found["verdict"]["grade"] == "caution"
    assert "--group patient" in found["verdict"]["headline"]
    grouped = run("evaluate" + QUICK + " --folds 2 --group patient")
    assert grouped["verdict"]["headline"].startswith("Do not rely on this model for new groups")
    assert "180 rows in 30 groups" in grouped["scored_on"]
    assert found["further_splits"][0]["scored_on"] == grouped["scored_on"]


@pytest.mark.slow
def test_a_model_with_a_real_signal_passes_for_new_patients(run):
    patients(slope=5, count=60)
    line = "--effort quick --hidden none --likelihood gaussian"  # the true model
    found = run(f"evaluate t.csv --target y {line} --folds 2 --ignore patient")
    assert found["verdict"]["grade"] == "good"
    assert "held up on new groups" in found["verdict"]["headline"]


def test_a_random_walk_is_no_forecast_and_a_steady_effect_is(run):
    rng = np.random.default_rng(0)
    day, x = pd.date_range("2020-01-01", periods=300), rng.normal(size=300)
    write(day=day, y=rng.normal(size=300).cumsum())
    headline = run("evaluate" + QUICK + " --folds 2")["verdict"]["headline"]
    assert headline.startswith("Use only for rows within the fitted period")
    assert "--time day" in headline
    write(day=day, x=x, y=3 * x + rng.normal(size=300))
    found = run("evaluate t.csv --target y --effort quick --hidden none --folds 2 --time day")
    assert found["verdict"]["headline"].endswith("held up on later dates.")
    assert found["scores"]["latest values"]["rmse"] > 2 * found["scores"]["dubiety"]["rmse"]


@pytest.mark.slow
def test_rows_without_weight_are_neither_scored_nor_grouped(run):
    patients()
    write(**pd.read_csv("t.csv").assign(w=lambda table: 1 * (table.index >= 60)))
    found = run("evaluate" + QUICK + " --folds 2 --ignore patient --weight w")
    assert found["further_splits"][0]["scored_on"].startswith("120 rows in 20 groups")


def test_a_second_table_is_scored_only_on_new_groups(run):
    patients(count=10)
    rng = np.random.default_rng(1)
    names = [f"p{i}" for i in range(30)]
    write("new.csv", patient=names, **dict(zip("abcy", rng.normal(size=(4, 30)), strict=True)))
    found = run("evaluate" + QUICK + " --group patient --test new.csv")
    assert found["scored_on"].startswith("20 rows")


@pytest.mark.slow
def test_compare_holds_out_groups_or_says_that_it_should(run):
    patients()
    line = "compare t.csv --target y --effort quick --method map --hidden 32"
    mixed, apart = run(line + " --ignore patient"), run(line + " --group patient")
    assert "--group patient" in mixed["remarks"][-1]
    assert not any("--group" in remark for remark in apart["remarks"])
    assert apart["candidates"]["map/32"]["rmse"] > mixed["candidates"]["map/32"]["rmse"]


@pytest.mark.slow
def test_weights_and_exposure_reach_the_fit_the_scores_and_the_page(run, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("new.csv", "t.csv"):
        x, years, heavy = rng.normal(size=400), rng.uniform(1, 5, 400), rng.random(400) < 0.5
        y = rng.poisson(years * np.exp(x / 2) * np.where(heavy, 4, 1))
        write(name, x=x, years=years, w=1 + 8 * heavy, y=y)
    run("fit" + QUICK + " --weight w --exposure years --likelihood negative_binomial -o m.dub")
    model, new = dubiety.load("m.dub"), pd.read_csv("new.csv")
    assert model.predict(pd.DataFrame({"x": [0.0]}), exposure=1) == pytest.approx(3.7, rel=0.1)
    errors = model.predict(new[["x"]], exposure=new["years"]) - new["y"]
    scores = run("report m.dub new.csv")["scores"]
    assert scores["dubiety"]["rmse"] == pytest.approx(
        np.average(errors**2, weights=new["w"]) ** 0.5
    )
    assert "for one unit of exposure" in (tmp_path / "report.html").read_text("utf-8")
    calibrated = dubiety.calibrate(model, new[["x"]], new["y"], exposure=new["years"])
    lower, upper = calibrated.interval(new[["x"]], exposure=new["years"])
    assert ((lower <= new["y"]) & (new["y"] <= upper)).mean() == pytest.approx(0.9, abs=0.02)
    with pytest.raises(dubiety.DubietyError, match="needs `best`"):
        dubiety.suggest(model, new[["x"]], 1, goal="maximize")
    new.drop(columns="years").to_csv("new.csv", index=False)
    assert "'years'" in run("evaluate m.dub new.csv")
    assert "fixed by the model" in run("evaluate m.dub t.csv --likelihood poisson")


def test_censored_rows_are_no_misses(run):
    rng = np.random.default_rng(0)
    x, limit = rng.normal(size=500), rng.exponential(2.5, 500)
    real = np.exp(x + 0.4 * rng.normal(size=500))
    write(x=x, open=real > limit, y=np.minimum(real, limit))
    found = run("evaluate" + QUICK + " --censored open --folds 2")
    assert found["verdict"]["grade"] == "good"
    assert found["scores"]["dubiety"]["coverage"] == pytest.approx(0.9, abs=0.04)
    assert "rmse" not in found["scores"]["dubiety"]
    write(x=x, open=real > limit, y=x > 0)
    assert "numeric target" in run("evaluate" + QUICK + " --censored open")
