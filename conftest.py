import numpy as np
import pytest
import torch
from hypothesis import settings

import dubiety

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(dubiety=dubiety, np=np, torch=torch)
