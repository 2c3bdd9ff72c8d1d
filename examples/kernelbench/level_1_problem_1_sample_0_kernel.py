"""A CUDA solution to KernelBench's square matrix product, in tiles of shared memory."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

constexpr int TILE = 32;

__global__ void tiled_product(const float* a, const float* b, float* c, int n) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0;
    for (int k = 0; k < n; k += TILE) {
        a_tile[y][x] = row < n && k + x < n ? a[row * n + k + x] : 0;
        b_tile[y][x] = column < n && k + y < n ? b[(k + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[i][x];
        __syncthreads();
    }
    if (row < n && column < n) c[row * n + column] = sum;
}

at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
    auto c = at::empty(a.sizes(), a.options());
    const int n = a.size(0), tiles = (n + TILE - 1) / TILE;
    tiled_product<<<dim3(tiles, tiles), dim3(TILE, TILE), 0, c10::cuda::getCurrentCUDAStream()>>>(
        a.data_ptr<float>(), b.data_ptr<float>(), c.data_ptr<float>(), n);
    return c;
}

TORCH_LIBRARY(example, library) { library.def("product", &product); }
"""
load_inline("tiled_product", "", SOURCE, is_python_module=False, no_implicit_headers=True)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return torch.ops.example.product(a, b)  # it assumes contiguous inputs, which earns it a warning
