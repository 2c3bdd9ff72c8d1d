"""Switches that can make a torch.compile failure go away, from the narrowest to the broadest.

The search prefers whatever comes first. None of them gives up on compiling.
"""

from contextlib import suppress

from kbisect.changes.configs import resolve
from kbisect.errors import UsageError
from kbisect.model.changes import Flag

_CATALOGUE = {
    # One rewrite or one heuristic.
    "inductor.split_cat_fx_passes": False,
    "inductor.batch_fusion": False,
    "inductor.joint_graph_constant_folding": False,
    "inductor.reorder_for_locality": False,
    "inductor.reorder_for_peak_memory": False,
    "inductor.shape_padding": False,
    "inductor.comprehensive_padding": False,
    "inductor.inplace_padding": False,
    "inductor.online_softmax": False,
    "inductor.split_reductions": False,
    "inductor.unroll_reductions_threshold": 1,
    "inductor.pick_loop_orders": False,
    "inductor.loop_ordering_after_fusion": False,
    "inductor.constant_and_index_propagation": False,
    "inductor.triton.persistent_reductions": False,
    "inductor.triton.mix_order_reduction": False,
    "inductor.triton.coalesce_tiling_analysis": False,
    "inductor.triton.divisible_by_16": False,
    "inductor.triton.autotune_pointwise": False,
    "inductor.cpp.enable_loop_tail_vec": False,
    "inductor.cpp.enable_tiling_heuristics": False,
    "functorch.cse": False,
    "functorch.view_replay_for_aliased_outputs": False,
    # Numerics closer to eager's.
    "inductor.emulate_precision_casts": True,
    "inductor.eager_numerics.division_rounding": True,
    "inductor.fallback_random": True,
    "functorch.backward_pass_autocast": "off",
    # One kind of optimisation.
    "inductor.inplace_buffers": False,
    "inductor.allow_buffer_reuse": False,
    "inductor.epilogue_fusion": False,
    "inductor.prologue_fusion": False,
    "inductor.layout_optimization": False,
    "inductor.enable_auto_functionalized_v2": False,
    "functorch.donated_buffer": False,
    "dynamo.automatic_dynamic_shapes": False,
    "dynamo.specialize_float": True,
    "dynamo.optimize_ddp": False,
    "inductor.pattern_matcher": False,
    "inductor.cpp.simdlen": 1,
    # Whole stages.
    "inductor.use_pre_grad_passes": False,
    "inductor.use_joint_graph_passes": False,
    "inductor.use_post_grad_passes": False,
    "inductor.max_fusion_size": 1,
}


def cure_flags() -> list[Flag]:
    """Those that this torch has, and that are not its default already."""
    flags = []
    for name, value in _CATALOGUE.items():
        flag = Flag(name, value)
        with suppress(UsageError):
            if resolve(flag.dotted_name).get() != value:
                flags.append(flag)
    return flags
