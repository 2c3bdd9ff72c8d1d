"""A real miscompile in torch 2.13: with freezing and linear binary folding both on, this model's output is wrong.

Nothing here is planted. The other thirty flags are harmless.
"""

import torch
from torch import Tensor, nn

import kbisect


class Scaled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.second(torch.relu(self.first(x) * 0.5)) * 4.0
        return result


FLAGS = {
    "aggressive_fusion": True,
    "allow_buffer_reuse": False,
    "batch_fusion": False,
    "comprehensive_padding": False,
    "constant_and_index_propagation": False,
    "conv_1x1_as_mm": True,
    "coordinate_descent_check_all_directions": True,
    "coordinate_descent_tuning": True,
    "dce": True,
    "decompose_mem_bound_mm": True,
    "efficient_conv_bn_eval_fx_passes": True,
    "enable_linear_binary_folding": True,
    "epilogue_fusion": False,
    "epilogue_fusion_first": True,
    "force_fuse_int_mm_with_mul": True,
    "force_shape_pad": True,
    "group_fusion": True,
    "inplace_buffers": False,
    "keep_output_stride": False,
    "layout_optimization": False,
    "max_fusion_size": 32,
    "memory_planning": True,
    "freezing": True,
    "permute_fusion": True,
    "pick_loop_orders": False,
    "realize_opcount_threshold": 20,
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "shape_padding": False,
    "size_asserts": False,
    "split_reductions": False,
    "unroll_reductions_threshold": 4,
}

hunt = kbisect.Hunt(
    model=Scaled,
    inputs=lambda: torch.randn(4, 16),
    changes=[kbisect.Flag(f"inductor.{name}", value) for name, value in FLAGS.items()],
    compile=True,
)
