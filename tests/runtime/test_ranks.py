from datetime import timedelta

import torch
from torch import distributed

from dubiety.runtime import ranks


def test_the_users_timeout_is_kept(tmp_path):
    store, timeout = distributed.FileStore(str(tmp_path / "store"), 1), timedelta(seconds=77)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timeout)
    try:
        with ranks.joined(True) as team:
            assert team.group._get_backend(torch.device("cpu")).options._timeout == timeout
    finally:
        distributed.destroy_process_group()
