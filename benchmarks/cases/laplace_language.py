"""The default next-token posterior of distilgpt2, on 32 rows of 8 tokens: time and peak memory."""

import resource
import time

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dubiety
from benchmarks import harness

NAME, ROWS, TOKENS = "distilbert/distilgpt2", 32, 8


@torch.no_grad()
def run(options: harness.Options) -> None:
    net = AutoModelForCausalLM.from_pretrained(NAME)
    sentences = pd.read_csv(options.data / "text" / "sst2_dev.tsv", sep="\t", quoting=3)["text_a"]
    ids = AutoTokenizer.from_pretrained(NAME)(" ".join(sentences[:40]))["input_ids"]
    train, test = torch.tensor(ids[: 2 * ROWS * (TOKENS + 1)]).view(2, ROWS, -1)
    fit, start = dubiety.fit, time.process_time()
    posterior = fit(net, (train[:, :-1], train[:, 1:]), "categorical", pretrained=True)
    fitted = time.process_time()
    probs, predicted = posterior.predict(test[:, :-1]).probs, time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    both = (probs, net(test[:, :-1]).logits.softmax(2))
    losses = [-float(p.gather(2, test[:, 1:, None]).log().mean()) for p in both]
    harness.header("fit, CPU s", "predict, CPU s", "peak MB", "log-loss", "plain")
    harness.row([fitted - start, predicted - fitted, peak, *losses])
