"""The shipped kernels with 48 random suites each, to learn which of the default suites' survivors can be killed."""

import random
from dataclasses import replace

import torch

from kbisect.workloads.cuda.child import kernels_of

SIZES = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 128, 255, 256, 257, 511, 513, 1023, 1024, 1025, 2049]
VALUES = [
    torch.randn,
    torch.rand,
    lambda *shape: -1 - torch.rand(*shape),
    lambda *shape: 30 * torch.randn(*shape),
    lambda *shape: 1e-4 * torch.randn(*shape),
    lambda *shape: torch.randn(*shape) * 10 ** torch.randint(-3, 3, shape).float(),
    lambda *shape: torch.randint(-2, 3, shape).float(),
    lambda *shape: torch.randn(*shape) + 200 * (torch.rand(*shape) < 0.02),
]


def suite(name, number):
    rng, draw = random.Random(number), VALUES[number % len(VALUES)]
    m, k, n = (rng.choice(SIZES) for _ in range(3))
    rows = 20_000 if number % 12 == 5 else m  # enough blocks to fill the device, so that races have their chance
    if name.startswith("matmul"):
        return lambda: (draw(*((k, m) if name == "matmul_ta" else (m, k))), draw(k, n))
    columns = min(k, 300) if rows > m else k * (9 if rows < 20 else 1)
    return lambda: (draw(rows, columns), *([torch.randn(columns)] if name == "rmsnorm" else []))


kernels = [
    replace(kernel, suites={f"random {number}": suite(name, number) for number in range(48)})
    for name, kernel in kernels_of([]).items()
]
