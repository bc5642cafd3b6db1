"""`dubiety demo`: the two commands on the diabetes table (Efron et al. 2004)."""

import tempfile
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from dubiety import metrics
from dubiety.cli import commands
from dubiety.loading import load


def run() -> None:
    table = load_diabetes(as_frame=True, scaled=False).frame.rename(
        columns={"target": "progression"}
    )
    train, test = train_test_split(table, test_size=0.25, random_state=0)
    print(f"Diabetes progression: fitting {len(train)} patients, and holding out {len(test)}.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train.to_csv(folder / "train.csv", index=False)
        test.to_csv(folder / "test.csv", index=False)
        print("\n$ dubiety fit train.csv --target progression -o model.dub", flush=True)
        commands.fit(folder / "train.csv", "progression", folder / "model.dub", [], "auto", {})
        print("\n$ dubiety predict model.dub test.csv -o out.csv", flush=True)
        commands.predict(folder / "model.dub", folder / "test.csv", 0.9, folder / "out.csv")
        shown = pd.read_csv(folder / "out.csv").loc[:4, "progression":]
        print(shown.round(1).to_string(index=False))
        scores = metrics.scores(load(folder / "model.dub").predict_dist(test), test["progression"])
    print("\nHeld-out scores (intervals at 90%)")
    for score, value in scores.items():
        print(f"  {score.replace('_', ' '):<18}{value:9.3f}")
