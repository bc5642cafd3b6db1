"""Two processes on loopback. This file is also the script that they run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from architectures import CASES
from support import LinearProblem, mlp, short, sine
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import dubiety
from dubiety.errors import RankError
from dubiety.fitting import METHODS
from dubiety.methods import MCLMC, NUTS, SGHMC, VI, Laplace
from dubiety.runtime import checkpoints

pytestmark = pytest.mark.slow
STRUCTURES = ["full", "kronecker", "diagonal"]
SAMPLERS = {"vi": VI("full"), "nuts": NUTS(warmup=150, draws=200), "mclmc": MCLMC(draws=200)}
SAMPLERS["sghmc"] = SGHMC(epochs=2000, batch_size=20)


def uneven(rank, *tensors):
    return tuple(t[: len(t) // 5] if rank == 0 else t[len(t) // 5 :] for t in tensors)


def laplace(rank, rows, structure, form):
    torch.manual_seed(0)
    net, (x, y) = mlp(1, 8, 8, 1).double(), (t.double() for t in sine(rows))
    data = (x, y)
    if rank is not None and form == "shards":
        data = uneven(rank, x, y)
    if rank is not None and form == "sampler":
        dataset = Subset(TensorDataset(x, y), range(rows))
        data = DataLoader(dataset, 8, sampler=DistributedSampler(dataset))
    method = Laplace(structure=structure)
    posterior = dubiety.fit(net, data, "gaussian", method=method, pretrained=True)
    return torch.cat([posterior.predict(3 * x).std, x.new_tensor([posterior.log_evidence])])


LAPLACE = [(rows, s, "shards") for s in STRUCTURES for rows in (31, 201)]
LAPLACE += [(201, "kronecker", "sampler"), (201, "full", "copies")]


def everything(rank, folder):
    found = {case: laplace(rank, *case) for case in LAPLACE}
    problem = LinearProblem()
    shard = uneven(rank, problem.x, problem.y)
    found["evidence"] = problem.fit("laplace", shard).log_evidence
    for name, method in SAMPLERS.items():
        for form, data in (("shards", shard), ("copies", None)):
            found[name, form] = problem.whitened(problem.fit(method, data, seed=rank), 2000)
    torch.manual_seed(rank)  # so the processes' networks differ
    x, y = sine(60)
    for name in METHODS:
        for form, data in (("shards", uneven(rank, x, y)), ("copies", (x, y))):
            net, method = mlp(1, 6, 1, activation=torch.nn.ReLU), short(name, members=4)
            posterior = dubiety.fit(net, data, "gaussian", method=method, effort="quick")
            found["every", name, form] = posterior.predict(x).log_prob(y)
    torch.manual_seed(0)
    net, x, y, _ = CASES["convolution"](40)
    for form, data in (("shards", uneven(rank, x, y)), ("copies", (x, y))):
        posterior = dubiety.fit(net, data, "categorical", method=short("ensemble", members=4))
        found["norm", form] = posterior.predict(x).log_prob(y)
    found["resumed"] = resumed(rank, folder)
    found["refusals"] = refusals(rank)
    torch.save(found, folder / f"result{rank}")


def resumed(rank, folder):
    def fit(**options):
        data, method = uneven(rank, *sine(60)), short("vi", epochs=200)
        torch.manual_seed(0)
        return dubiety.fit(mlp(1, 6, 1), data, "gaussian", method=method, **options).elbo

    original = checkpoints.Checkpoint._record

    def record(self, key, record, write):
        original(self, key, record, write)
        if record[0] == 48:
            raise KeyboardInterrupt

    checkpoints.Checkpoint._record = record
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=folder / "fit", checkpoint_seconds=0)
    checkpoints.Checkpoint._record = original
    return fit(checkpoint=folder / "fit"), fit()


def refusals(rank):
    (x, y), messages = sine(20), []
    bad = [
        {"data": (x, y / (1 - rank))},
        {"data": (x.roll(rank), y.roll(rank))},
        {"data": (x, y), "method": ["vi", "map"][rank]},
        {"data": (sine(200)[0] + 9 * rank, sine(200)[1]), "model": torch.nn.BatchNorm1d(1)},
    ]
    for options in bad:
        with pytest.raises(dubiety.DubietyError) as refusal:
            dubiety.fit(**{"model": mlp(1, 1), "likelihood": "gaussian"} | options)
        messages.append(str(refusal.value))
    return messages


def dying(rank, when):
    calls, net = iter(range(10**9)), mlp(1, 4, 1, activation=torch.nn.ELU)
    net.register_forward_hook(lambda *_: os._exit(3) if rank and next(calls) == 50 else None)
    if rank and when == "before":
        os._exit(3)
    with pytest.raises(RankError, match="has stopped"):
        dubiety.fit(net, uneven(rank, *sine(60)), "gaussian", method="vi")
    os._exit(0)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, __file__, folder], check=True, timeout=900, env=_LOOPBACK)
    return [torch.load(folder / f"result{rank}") for rank in range(2)]


_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
_LOOPBACK["PYTHONPATH"] = os.pathsep.join(sys.path)  # which pytest has added `tests` to


@pytest.mark.parametrize("case", LAPLACE, ids=str)
def test_laplace_is_the_single_processs(results, case):
    torch.testing.assert_close(results[0][case], laplace(None, *case))


def test_laplace_from_scratch_is_exact(results):
    assert results[0]["evidence"] == pytest.approx(LinearProblem().log_evidence)


@pytest.mark.parametrize("form", ["shards", "copies"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_closed_form_is_found(results, name, form):
    z = results[0][name, form]
    assert z.mean(0).abs().max() < 0.25
    assert (z.T.cov() - torch.eye(4)).abs().max() < 0.4


def test_every_process_ends_with_the_same_posterior(results):
    first, second = ({k: v for k, v in found.items() if k != "refusals"} for found in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_resumed_fit_is_the_unbroken_one(results):
    again, whole = results[0]["resumed"]
    assert again == whole


def test_a_refusal_in_one_process_reaches_the_other(results):
    first, second = (found["refusals"] for found in results)
    assert "Another process" in first[0]
    assert "y holds" in second[0]
    assert "count twice" in first[1]
    assert "same options" in first[2]
    assert "BatchNorm" in first[3]


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_dead_process_gives_an_error(when, tmp_path):
    processes = [
        subprocess.Popen([sys.executable, __file__, tmp_path, str(rank), when], env=_LOOPBACK)
        for rank in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 3]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if len(sys.argv) == 2:
        distributed.init_process_group("gloo")
        everything(distributed.get_rank(), folder)
        distributed.destroy_process_group()
    else:
        rank = int(sys.argv[2])
        distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
        distributed.barrier()
        dying(rank, sys.argv[3])
