"""DistilBERT from the Hugging Face hub, fitted on half of SST-2's development set."""

from functools import partial

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import dubiety
from benchmarks import harness
from dubiety import metrics
from dubiety.model.distributions.observation import Choices
from dubiety.model.predictive import Blocks, Predictive

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FITS = {
    "laplace": {"method": "laplace", "parameters": "last_layer"},
    "dropout": {"method": "dropout", "parameters": "last_layer"},
    "own-dropout": {"method": "dropout"},
}


@torch.no_grad()
def run(options: harness.Options) -> None:
    net = AutoModelForSequenceClassification.from_pretrained(NAME)
    table = pd.read_csv(options.data / "text" / "sst2_dev.tsv", sep="\t", quoting=3)
    encode = partial(AutoTokenizer.from_pretrained(NAME), padding=True, return_tensors="pt")
    (x, y), (x_test, y_test) = (
        (encode(half["text_a"].tolist()), half["label"].to_numpy())
        for half in (table[::2], table[1::2])
    )

    def forward(size: int) -> torch.Tensor:
        batches = zip(*(part.split(size) for part in x_test.values()), strict=True)
        return torch.cat([net(**dict(zip(x_test, b, strict=True))).logits for b in batches])

    def report(name: str, p: Predictive, *seconds: object) -> None:
        scores = metrics.scores(p, y_test)
        figures = (-scores["log_likelihood"], scores["calibration_error"], scores["accuracy"])
        harness.row([name, *figures, *seconds])

    harness.header("model", "log-loss", "calibration error", "accuracy", "fit s", "predict s")
    logits, seconds = harness.timed(partial(forward, 32))
    family = Choices(logits.double().log_softmax(1)[None, :, None])
    report(
        "plain",
        Predictive(Blocks(lambda _: family, len(logits), 1, len(logits)), (), torch.float64),
        "",
        seconds,
    )
    for name in options.methods or FITS:
        fit = partial(dubiety.fit, net, (x, y), "categorical", pretrained=True, **FITS[name])
        posterior, fitting = harness.timed(fit)
        p, seconds = harness.timed(partial(posterior.predict, x_test))
        report(name, p, fitting, seconds)
