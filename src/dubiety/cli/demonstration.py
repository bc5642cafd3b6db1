"""`dubiety demo`: the commands, on the diabetes table (Efron et al. 2004)."""

import tempfile
from itertools import count
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from dubiety.cli import learning, output, predicting
from dubiety.runtime.files import refusing

_NAMES = {
    "bmi": "body mass index",
    "bp": "blood pressure",
    "s1": "cholesterol",
    "s2": "LDL",
    "s3": "HDL",
    "s4": "cholesterol / HDL",
    "s5": "log triglycerides",
    "s6": "blood sugar",
    "target": "progression",
}


def run(page: Path | None) -> None:
    pages = (Path(f"dubiety-demo-{n}.html" if n > 1 else "dubiety-demo.html") for n in count(1))
    page = page or next(path for path in pages if not path.exists())
    output.check(page)
    table = load_diabetes(as_frame=True, scaled=False).frame.rename(columns=_NAMES)
    parts = train_test_split(table, test_size=0.25, random_state=0)
    output.show(
        f"Diabetes progression: fitting {len(parts[0])} patients, holding out {len(parts[1])}."
    )
    with refusing("write", "the temporary files"), tempfile.TemporaryDirectory() as folder:
        train, test, model, out = (
            Path(folder, name) for name in ("train.csv", "test.csv", "model.dub", "out.csv")
        )
        for part, path in zip(parts, (train, test), strict=True):
            part.to_csv(path, index=False)
        output.show("\n$ dubiety fit train.csv --target progression -o model.dub")
        learning.fit(train, model, None, {"target": "progression"})
        output.show("\n$ dubiety predict model.dub test.csv --above 200 -o out.csv")
        predicting.predict(model, test, predicting.Wanted(0.9, [200], []), None, out, {})
        shown = pd.read_csv(out).loc[:4, "progression":"p_above_200"]
        output.show(shown.round(2).to_string(index=False))
        output.show("\n$ dubiety evaluate model.dub test.csv")
        learning.evaluate([model, test], None, None, 0.9, {})
        output.show(f"\n$ dubiety report model.dub test.csv -o {page}")
        learning.report([model, test], page, None, None, 0.9, {})
