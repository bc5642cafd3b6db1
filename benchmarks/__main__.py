"""Run benchmark cases, giving dubiety and its peers the same cores."""

import argparse
import os
import pkgutil
import platform
from importlib import import_module
from pathlib import Path

from benchmarks import cases
from benchmarks.harness import Options


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(cases.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder; see docs/benchmarks.md")
    parser.add_argument("cases", nargs="+", choices=names)
    parser.add_argument("--cores", type=int, default=1, help="cores for everyone (default 1)")
    parser.add_argument("--sets", nargs="+", default=(), help="only these data sets")
    parser.add_argument("--methods", nargs="+", default=(), help="only these contestants")
    parser.add_argument("--splits", type=int, help="only the first so many splits")
    parser.add_argument("--effort", default="default", help="of the regression case")
    parser.add_argument("--resume", type=Path, help="a file that keeps regression's finished fits")
    arguments = vars(parser.parse_args())
    chosen, options = arguments.pop("cases"), Options(**arguments)

    # Before any numerical library is imported, since each sizes its thread pool just once.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    for pool in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{pool}_NUM_THREADS"] = str(options.cores)
    os.environ["JAX_NUM_CPU_DEVICES"] = str(options.cores)
    for name in chosen:
        case = import_module(f"benchmarks.cases.{name}")
        print(f"\n## {str(case.__doc__).splitlines()[0]}")
        print(f"{options.cores} core(s) of {platform.machine()}\n", flush=True)
        case.run(options)


if __name__ == "__main__":
    main()
