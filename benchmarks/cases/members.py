"""Training eight small members together, beside a plain PyTorch loop with the same steps."""

import torch
from torch.nn import functional

import dubiety
from benchmarks import harness, uci
from dubiety.estimators.networks import dense_network
from dubiety.methods import Ensemble

MEMBERS, EPOCHS, BATCH = 8, 100, 128


def run(options: harness.Options) -> None:
    split = next(uci.splits(options.data, "concrete")).standardised()[0]
    x, y = torch.from_numpy(split.x), torch.from_numpy(split.y)[:, None]
    method = Ensemble(members=MEMBERS, epochs=EPOCHS, batch_size=BATCH)
    harness.header("hidden", "dubiety, seconds", "PyTorch loop", "ratio")
    for hidden in ([50], [50, 50]):
        widths = [x.shape[1], *hidden, 1]

        def ours(widths: list[int] = widths) -> None:
            dubiety.fit(dense_network(widths, "relu"), (x, y), "gaussian", method=method)

        def loop(widths: list[int] = widths) -> None:
            for member in range(MEMBERS):
                net = dense_network(widths, "relu", member)
                adam = torch.optim.Adam(net.parameters(), 0.01, fused=True)
                for _ in range(EPOCHS):
                    for rows in torch.randperm(len(x)).split(BATCH):
                        adam.zero_grad()
                        functional.mse_loss(net(x[rows]), y[rows]).backward()
                        adam.step()

        times = harness.race({"ours": ours, "loop": loop}, 2)
        harness.row([hidden, times["ours"], times["loop"], times["loop"] / times["ours"]])
