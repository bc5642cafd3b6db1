"""However a loader repeats, pads or drops its rows, each counts once."""

import pytest
import torch
from torch.utils import data as loading
from torch.utils.data import BatchSampler, DataLoader

from dubiety import DubietyError
from dubiety.data import as_rows, stream

Y = torch.arange(100.0)
ROWS = loading.Subset(loading.TensorDataset(Y[:, None], Y), range(100))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 32)


def counted(loader):
    return sorted(as_rows(loader, 0).whole().y.tolist())


class Resampled:
    """Draws with replacement from the first 80 rows."""

    def __iter__(self):
        return iter(torch.randint(80, (80,)))


class Buckets:
    """Shuffled batches of rows with one remainder, without the short ones."""

    def __iter__(self):
        for remainder in range(2):
            yield from BatchSampler(loading.SubsetRandomSampler(range(remainder, 80, 2)), 7, True)


class Shard:
    """As Accelerate's: a process's batches, padded with the first."""

    def __init__(self, batch_sampler, process_index):
        self.batch_sampler, self.process_index, self.num_processes = batch_sampler, process_index, 2

    def __iter__(self):
        return iter([*self.batch_sampler, [0]][self.process_index :: 2])


SAMPLERS = {
    "weighted": BatchSampler(loading.WeightedRandomSampler([1] * 80 + [0] * 20, 500), 7, False),
    "dropping": BatchSampler(loading.RandomSampler(range(80)), 7, True),
    "resampled": BatchSampler(Resampled(), 7, True),
    "buckets": Buckets(),
    "overlapping": [list(range(50)), list(range(30, 80))],
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_batch_samplers_rows_count_once(kind):
    assert counted(DataLoader(ROWS, batch_sampler=SAMPLERS[kind])) == Y[:80].tolist()


def test_so_do_those_of_a_dataset_that_takes_whole_batches():
    loader = DataLoader(ROWS.dataset, batch_size=None, sampler=SAMPLERS["weighted"])
    assert counted(loader) == Y[:80].tolist()


def test_batches_of_a_samplers_own_making_stay_apart():
    def collate(rows):
        assert len({int(y) % 2 for _, y in rows}) == 1
        return loading.default_collate(rows)

    rows = as_rows(DataLoader(ROWS, batch_sampler=Buckets(), collate_fn=collate), 0)
    assert sum(map(len, rows.shuffled(1, 0))) == 80


@pytest.mark.parametrize("kind", ["dropping", "buckets"])
def test_shards_are_not_padded(kind):
    first, second = (
        counted(DataLoader(ROWS, batch_sampler=Shard(SAMPLERS[kind], i))) for i in (0, 1)
    )
    assert sorted(first + second) == Y[:80].tolist()


def test_a_sampler_that_never_shows_all_its_rows_is_refused():
    class Few:
        def __iter__(self):
            yield torch.randint(10**9, (2,))

    with pytest.raises(DubietyError, match="other rows at each pass"):
        as_rows(DataLoader(range(10**9), batch_sampler=Few()), 0)


class Iterated(loading.IterableDataset):
    def __init__(self, sharded=False, noise=0.0):
        self.sharded, self.noise = sharded, noise

    def __iter__(self):
        worker = loading.get_worker_info()
        y = Y[worker.id :: worker.num_workers] if self.sharded else Y
        return zip(y[:, None] + self.noise * torch.rand(1), y, strict=True)


@pytest.mark.parametrize("sharded", [False, True])
def test_workers_do_not_repeat_an_iterable_dataset(sharded):
    assert counted(DataLoader(Iterated(sharded), 10, num_workers=2)) == Y.tolist()


def test_workers_whose_rows_may_be_repeats_are_refused():
    with pytest.raises(DubietyError, match="100 rows with one worker, and 200 with 2"):
        as_rows(DataLoader(Iterated(noise=1.0), 10, num_workers=2), 0)
