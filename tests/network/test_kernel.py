import math

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from support import mlp
from torch import nn

from dubiety.network import Network
from dubiety.network.compiled import simd
from dubiety.runtime import vectormath


def both_paths(net, x, stack, parameters="all"):
    network = Network(net, x, parameters)
    assert network.is_compiled
    weights = network.initialise(stack, torch.Generator().manual_seed(0)) + 0.01
    expected, pull_expected = network.plain().vjp(weights, x)
    found, pull = network.vjp(weights, x)
    gradient = torch.randn_like(expected)
    assert torch.equal(network.at(x, several=False)(weights), found)
    return (found, expected), (pull(gradient), pull_expected(gradient))


@given(
    widths=st.lists(st.integers(1, 70), min_size=2, max_size=5),
    rows=st.sampled_from([1, 7, 63, 64, 65, 200]),
    stack=st.integers(1, 5),
    activation=st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Identity]),
    bias=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_kernel_equals_autograd(widths, rows, stack, activation, bias, dtype):
    torch.manual_seed(0)
    net = mlp(*widths, activation=activation, bias=bias).to(dtype)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    for found, expected in both_paths(net, 2 * torch.randn(rows, widths[0], dtype=dtype), stack):
        assert (found - expected).abs().max() <= tolerance * expected.abs().max() + tolerance / 10


@pytest.mark.parametrize("parameters", ["last_layer", ["0.bias", "2.*"]])
def test_kernel_with_fixed_weights(parameters):
    for found, expected in both_paths(mlp(3, 9, 5, 2), torch.randn(70, 3), 3, parameters):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("widths", "activation", "bias"),
    [((90, 30, 2), nn.ReLU, True), ((300, 87, 5, 1), nn.SiLU, False), ((64, 3), nn.ReLU, True)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_mostly_zero_inputs_take_a_shortcut_to_the_same_bits(widths, activation, bias, dtype):
    net = mlp(*widths, activation=activation, bias=bias).to(dtype)
    dense = torch.randn(150, widths[0], dtype=dtype)
    x = dense * (torch.rand_like(dense) < 0.05)
    x[7] = 0
    for found, expected in both_paths(net, x, 3):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    network = Network(net, x)
    network.vjp(weights := network.weights[None], x)[1](torch.ones(1, 150, widths[-1], dtype=dtype))
    assert len(network.cost.compiled.kernel._spare[0].compressed[0]) == 151
    assert torch.equal(
        network.forward(weights, x), network.forward(weights, torch.cat([x, dense]))[:, :150]
    )


def test_workspace_is_clean_between_batches_of_different_sizes():
    x = torch.randn(200, 3)
    network = Network(mlp(3, 9, 2), x)
    weights = network.initialise(2, torch.Generator())

    def gradient(rows):
        outputs, pull = network.vjp(weights, x[:rows])
        return pull(outputs)

    first = gradient(10)
    gradient(200)
    assert torch.equal(gradient(10), first)


def test_results_do_not_depend_on_threads_or_on_a_rows_place():
    x = torch.randn(500, 4)
    network = Network(mlp(4, 40, 2, activation=nn.GELU), x)
    weights, order = network.initialise(3, torch.Generator()), torch.randperm(500)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            outputs, pull = network.vjp(weights, x)
            results.append((outputs, pull(outputs)))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))
    assert torch.equal(network.forward(weights, x[order]), results[0][0][:, order])
    for rows in (1, 3, 17, 1):  # narrow blocks, in buffers that earlier calls have used
        assert torch.equal(network.forward(weights, x[:rows]), results[0][0][:, :rows])


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+sse2,+avx,+avx2,+avx512f", (32, 64)),
        ("+sse2,+avx,+avx2,-avx512f", (16, 32)),
        ("+sse2,-avx", (16, 16)),
        ("+neon,+fp-armv8", (32, 16)),
    ],
)
def test_every_cpus_blocks_give_the_same_products(features, expected):
    # LLVM splits vectors that are too wide for this machine, so every shape can run here.
    registers = simd.Registers.of(features)
    assert registers == expected
    product, outer, collapse, gather, scatter = simd.operations(registers)
    units, depth, rows = 15, 13, simd.TILE

    @numba.njit
    def run(out, w, bias, x, sums, gradient):
        like = np.float32(0)
        product(like, (out, w, bias, x, x, units, depth, depth, 1, rows, simd.RECTIFY))
        outer(like, (sums, out, x, units, depth, rows))
        collapse(like, (gradient, sums, units * depth))

    w, bias, x = torch.randn(units, depth), torch.randn(units), torch.randn(depth, rows)
    out, gradient, sums = torch.empty(units, rows), torch.empty_like(w), torch.zeros(w.numel(), 16)
    run(*(tensor.data_ptr() for tensor in (out, w, bias, x, sums, gradient)))
    torch.testing.assert_close(out, (w @ x + bias[:, None]).relu())
    torch.testing.assert_close(gradient, out @ x.T, rtol=1e-4, atol=1e-4)
    assert not sums.any()

    @numba.njit
    def run_sparse(*addresses):
        gather(np.float32(0), (*addresses, 2, 112))
        scatter(np.float32(0), (*addresses, 2, 112))

    line, table, columns, values = (
        torch.ones(112),
        torch.randn(5, 112),
        torch.tensor([4, 1]),
        torch.randn(2),
    )
    total = 1 + values @ table[columns]
    updated = table.index_add(0, columns, values[:, None] * total)
    run_sparse(*(tensor.data_ptr() for tensor in (line, table, columns, values)))
    torch.testing.assert_close((line, table), (total, updated))


def test_single_precision_functions():
    exp, log, tanh, cdf = vectormath.exp, vectormath.log, vectormath.tanh, vectormath.normal_cdf
    evaluate = numba.njit(lambda xs: [(exp(x), log(exp(x)), tanh(x), cdf(x)) for x in xs])
    x = np.linspace(-30, 30, 5001, dtype=np.float32)
    found, x = np.array(evaluate(x)).T, x.astype(float)
    np.testing.assert_allclose(found[0], np.exp(x), rtol=3e-6)
    np.testing.assert_allclose(found[1], np.log(found[0]), rtol=3e-7, atol=1e-7)
    np.testing.assert_allclose(found[2], np.tanh(x), atol=5e-7)
    np.testing.assert_allclose(found[3], special.erfc(-x / math.sqrt(2)) / 2, atol=5e-7)
