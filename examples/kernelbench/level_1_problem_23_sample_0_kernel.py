"""A Triton solution to KernelBench's softmax: one program a row, in two passes."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_rows(source, target, width, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    largest = tl.full((BLOCK,), -1e30, tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for offset in range(0, width, BLOCK):
        columns = offset + tl.arange(0, BLOCK)
        values = tl.load(source + start + columns, mask=columns < width, other=-float("inf"))
        new_largest = tl.maximum(largest, values)
        total = total * tl.exp(largest - new_largest) + tl.exp(values - new_largest)
        largest = new_largest
    row_largest = tl.max(largest)
    row_total = tl.sum(total * tl.exp(largest - row_largest))
    for offset in range(0, width, BLOCK):
        columns = offset + tl.arange(0, BLOCK)
        values = tl.load(source + start + columns, mask=columns < width)
        tl.store(target + start + columns, tl.exp(values - row_largest) / row_total, mask=columns < width)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        softmax_rows[(len(x),)](x, y, x.shape[1], BLOCK=4096, num_warps=8)
        return y
