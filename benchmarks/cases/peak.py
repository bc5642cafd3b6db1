"""The dense kernel's share of one core's peak rate of float32 arithmetic."""

from itertools import pairwise
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from benchmarks import harness
from dubiety.estimators.networks import dense_network
from dubiety.network import Network
from dubiety.network.compiled.simd import HOST

LANES, CHAINS, ROUNDS, STACK = HOST.width // 4, 12, 20_000_000, 6
NETWORKS = [([8, 30, 30, 30, 2], 1000), ([8, 30, 30, 30, 2], 10_000), ([8, 60, 60, 2], 1000)]


@intrinsic
def _multiply_add(_: Any, rounds: Any, value: Any) -> Any:
    """Independent chains of fused multiply-adds, on whole vectors that never leave registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), LANES)
        name, form = f"llvm.fma.v{LANES}f32", ir.FunctionType(vector, [vector] * 3)
        fused, x = cgutils.get_or_insert_function(builder.module, form, name), vector(None)
        for lane in range(LANES):
            x = builder.insert_element(x, arguments[1], ir.IntType(32)(lane))
        sums = [cgutils.alloca_once_value(builder, vector([k] * LANES)) for k in range(CHAINS)]
        with cgutils.for_range(builder, arguments[0]):
            for place in sums:
                builder.store(builder.call(fused, [builder.load(place), x, x]), place)
        total = ir.FloatType()(0)
        for place in sums:
            for lane in range(LANES):
                found = builder.extract_element(builder.load(place), ir.IntType(32)(lane))
                total = builder.fadd(total, found)
        return total

    return value(rounds, value), generate


@numba.njit
def spin(rounds: int, value: float) -> float:
    return _multiply_add(rounds, numba.float32(value))


@torch.no_grad()
def run(options: harness.Options) -> None:
    seconds = harness.race({"spin": lambda: spin(ROUNDS, 0.5)})["spin"]
    peak = 2 * LANES * CHAINS * ROUNDS / seconds / 1e9
    print(f"Vectors of {LANES}; the peak is {peak:.0f} GFLOP/s.\n")
    harness.header("network", "rows", "GFLOP/s of a gradient", "share")
    for widths, rows in NETWORKS:
        x = torch.randn(rows, widths[0])
        network = Network(dense_network(widths, "relu"), x)
        weights = network.initialise(STACK, torch.Generator())

        def gradients(network: Network = network, weights: Any = weights, x: Any = x) -> None:
            for chunk in x.split(network.rows_at_once(STACK)) * 20:
                outputs, pull = network.vjp(weights, chunk)
                pull(outputs)

        sizes = [a * b for a, b in pairwise(widths)]
        operations = 20 * STACK * rows * 2 * (3 * sum(sizes) - sizes[0])  # none for the inputs
        rate = operations / harness.race({"ours": gradients})["ours"] / 1e9
        harness.row(["-".join(map(str, widths)), rows, rate, f"{rate / peak:.0%}"])
