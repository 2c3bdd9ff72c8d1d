"""Nine right kernels for contiguous float32 tensors. Each one's first suite is what KernelBench would give it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn

from kbisect.workloads.cuda.launch import Launch

Suites = Mapping[str, Callable[[], Any]]
_BLOCK, _MOST_BLOCKS, _TILE, _SLICES = 256, 1024, 16, 4
_SLOPE, _EPS = 0.01, 1e-5

_ELEMENTS: Suites = {
    "plain": lambda: rand(256, 1024),
    "signed, odd": lambda: 2 * randn(3, 1237),
    "one element": lambda: randn(1),
    "many": lambda: randn(700_001),
    "large values": lambda: 60 * randn(4099),
    "small values": lambda: 1e-3 * randn(515),
    "whole numbers": lambda: torch.arange(-16.0, 17.0),
}
_ROWS: Suites = {
    "plain": lambda: rand(128, 1024),
    "signed, odd": lambda: randn(37, 1000),
    "narrow": lambda: randn(301, 3),
    "long": lambda: randn(5, 5003),
    "far below zero": lambda: 3 * randn(67, 259) - 200,
    "small values": lambda: 2e-3 * randn(70, 129),
    "a peak in each column": lambda: randn(1100, 1100) + 150 * torch.eye(1100),
}
_PRODUCTS = {
    "plain": (128, 256, 64),
    "odd": (33, 47, 29),
    "thin": (70, 1, 3),
    "wide": (2, 9, 200),
    "deep": (17, 2049, 19),
    "many tiles": (515, 300, 530),
}


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _strided(x: Tensor, y: Tensor, *more: float) -> Launch:
    return Launch(min(_blocks(x.numel(), _BLOCK), _MOST_BLOCKS), _BLOCK, (x, y, x.numel(), *more))


def _tiled(a: Tensor, b: Tensor, c: Tensor) -> Launch:
    m, n = c.shape
    return Launch((_blocks(n, _TILE), _blocks(m, _TILE)), (_TILE, _TILE), (a, b, c, m, n, b.shape[0]))


def _in_slices(x: Tensor, y: Tensor) -> list[Launch]:
    rows, slices = _rows(x), x.new_full((_rows(x), _SLICES), torch.nan)
    return [
        Launch((rows, _SLICES), _BLOCK, (x, slices, x.shape[-1])),
        Launch(_blocks(rows, _BLOCK), _BLOCK, (slices, y, rows, _SLICES, x.shape[-1]), entry="finish"),
    ]


def _factors(transposed: bool) -> Suites:
    def suite(draw: Callable[..., Tensor], m: int, k: int, n: int) -> Callable[[], Any]:
        return lambda: (draw((k, m) if transposed else (m, k)), draw(k, n))

    return {name: suite(rand if name == "plain" else randn, *sizes) for name, sizes in _PRODUCTS.items()}


def _weighted(make: Callable[[], Tensor]) -> Callable[[], Any]:
    return lambda: (x := make(), 0.5 + rand(x.shape[-1]))


# By the name of its file in kernels/: each one's entry, launch, reference and suites.
SHIPPED: dict[str, tuple[Any, ...]] = {
    "leakyrelu": ("leakyrelu", lambda x, y: _strided(x, y, _SLOPE), lambda x: F.leaky_relu(x, _SLOPE), _ELEMENTS),
    "gelu": ("gelu<float>", _strided, F.gelu, _ELEMENTS),
    "sigmoid": (
        "sigmoid",
        lambda x, y: Launch(_blocks(x.numel(), 4 * _BLOCK), _BLOCK, (x, y, x.numel())),
        torch.sigmoid,
        _ELEMENTS,
    ),
    "logsoftmax": (
        f"logsoftmax<{_BLOCK}>",
        lambda x, y: Launch(_rows(x), _BLOCK, (x, y, x.shape[-1])),
        lambda x: x.log_softmax(-1),
        _ROWS,
    ),
    "matmul_mk": (f"matmul_mk<{_TILE}>", _tiled, lambda a, b: a @ b, _factors(transposed=False)),
    "matmul_ta": (f"matmul_ta<{_TILE}>", _tiled, lambda a, b: a.T @ b, _factors(transposed=True)),
    "mean": (("add_slices", "finish"), _in_slices, lambda x: x.mean(-1), _ROWS),
    "max": (
        "row_max",
        lambda x, y: Launch(_blocks(_rows(x), 8), (32, 8), (x, y, _rows(x), x.shape[-1])),
        lambda x: x.amax(-1),
        {**_ROWS, "some NaN": lambda: randn(90, 70).where(rand(90, 70) > 0.01, torch.nan)},
    ),
    "rmsnorm": (
        f"rmsnorm<{_BLOCK // 32}>",
        lambda x, weight, y: Launch(_rows(x), _BLOCK, (x, weight, y, x.shape[-1], _EPS)),
        lambda x, weight: x * (x.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight,
        {name: _weighted(make) for name, make in _ROWS.items()},
    ),
}
