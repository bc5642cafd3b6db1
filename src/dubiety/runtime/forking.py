"""Letting a forked child use threads after its parent has.

GNU OpenMP keeps a pool of threads, which a child does not inherit but would wait for. So the pool
is released before a fork, and each process starts another when it next needs one.
"""

import ctypes
import os
from functools import cache

import torch

_SOFT = 1  # omp_pause_soft, which keeps settings such as the number of threads


@cache
def release_threads_at_fork() -> None:
    """From now on. The symbol is looked for in the libraries that torch links to."""
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: pause(_SOFT))
