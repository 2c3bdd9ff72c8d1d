"""Every private name of torch's that kbisect relies on, and a self-check of which of them this torch has.

Each name in the table is an attribute of this module, and is looked up on first use. One that ends in `_of` is a
function that reads that attribute of its argument. torch's config modules are not here: they are what users set.
"""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from .patches import after_import, patch, wrap

F = TypeVar("F", bound=Callable[..., Any])

COMPARING, COMPILING, LOCATING = "comparing tensors", "hunting under torch.compile", "--locate"
GENERATED_FUNCTION = "GeneratedBackwardFor"  # begins the name of the autograd function that torch makes for an op
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # as torch's wrappers name a module
FLAT_WEIGHT = "_flat_param"  # the name of FSDP1's one weight, in a module and in its wrapper
FAKE_GROUP = "torch.testing._internal.distributed.fake_pg"  # importing it registers the backend `fake`
_WHERE_PRESENT = ""  # only some builds and versions have these
_BY_FEATURE = {
    COMPARING: {
        "pytree": "utils._pytree:",
        "DispatchMode": "utils._python_dispatch:TorchDispatchMode",
        "disable_dispatch_modes": "utils._python_dispatch:_disable_current_modes",
        "dispatch_mode_count": "_C:_len_torch_dispatch_stack",
        "without_function_modes": "_C:DisableTorchFunction",
        "DispatchKey": "_C:DispatchKey",
        "DispatchKeySet": "_C:DispatchKeySet",
        "parse_schema": "_C:parse_schema",
        "custom_ops": "_library.custom_ops:OPDEFS",
        "function_backward": "autograd.function:BackwardCFunction.apply",
        "attention_choice": ":_fused_sdp_choice",
        "each_norm": ":_foreach_norm",
        "op_names": "_C:_dispatch_get_all_op_names",
        "dispatch_keys_after": "_C:_dispatch_keyset_full_after",
        "backward_task": "_C:_current_graph_task_id",
        "saving_hooks": "_C:_autograd._top_saved_tensors_default_hooks",
        "EnoughRecomputed": "utils.checkpoint:_StopRecomputationError",
        "backward_node": "_C:_current_autograd_node",
        "next_node_number": "_C:_autograd._get_sequence_nr",
        "is_transforming": "_C:_are_functorch_transforms_active",
        "is_jit_tracing": "_C:_is_tracing",
        "frame_evaluation": "_C:_dynamo.eval_frame",
        "OpOverload": "_ops:OpOverload",
        "OpOverloadPacket": "_ops:OpOverloadPacket",
        "CustomOp": "_library.custom_ops:CustomOpDef",
        "module_call": "nn:Module._call_impl",
        "outer_module_call": "nn:Module._wrapped_call_impl",
        "compiled_call_of": "nn:Module._compiled_call_impl",
        "mapper_of": "nn:Module._apply",
        "remover_of": "library:Library._destroy",
        "schema_of": ":ops.aten.add.Tensor._schema",
        "version_of": ":Tensor._version",
        "view_test_of": ":Tensor._is_view",
        "NormBase": "nn.modules.batchnorm:_NormBase",
        "delay_device": "cuda:_sleep",
    },
    COMPILING: {
        "set_stance": "_dynamo.eval_frame:_set_stance",
        "Stance": "_dynamo.eval_frame:DynamoStance",
        "counters": "_dynamo.utils:counters",
        "tracing_rules": "_dynamo.trace_rules:get_torch_obj_rule_map",
        "tracing_handlers": "_dynamo.variables.torch:TorchInGraphFunctionVariable._get_handlers",
        "compile_starts": "_dynamo:callback_handler.run_start_callbacks",
        "compile_ends": "_dynamo:callback_handler.run_end_callbacks",
        "dynamo_warns": "_dynamo.convert_frame:log.warning",
        "flag_is_read": "utils._config_module:ConfigModule.__getattr__",
        "flags_are_copied": "utils._config_module:ConfigModule._get_dict",
        "UNSET": "utils._config_module:_UNSET_SENTINEL",
        "options_are_applied": ":_TorchCompileInductorWrapper.apply_options",
        "cpu_is_probed": "_inductor.cpu_vec_isa:VecISA.check_build",
        "cpu_probe_key": "_inductor.cpu_vec_isa:_get_isa_dry_compile_fingerprint",
        "inductor": "_inductor.compile_fx:",
    },
    LOCATING: {
        "backend_is_called": "_dynamo.output_graph:OutputGraph._call_user_compiler",
        "guards_are_made": "_dynamo.convert_frame:GuardedCode",
        "guard_helpers": "_dynamo.guards:_get_closure_vars",
        "run_graph": "_dynamo.backends.debugging:boxed_nop",
        "aot_autograd": "_dynamo.backends.common:aot_autograd",
        "partition": "_functorch.partitioners:min_cut_rematerialization_partition",
        "inductor_starts": "_inductor.compile_fx:_compile_fx_main",
        "graph_is_compiled": "_inductor.compile_fx:_compile_fx_inner",
        "decompositions": "_inductor.decomposition:",
        "op_is_decomposed": "fx.experimental.proxy_tensor:maybe_handle_decomp",
        "module_pass_runs": "fx.passes.graph_transform_observer:GraphTransformObserver.apply_gm_pass",
        "graph_pass_runs": "fx.passes.graph_transform_observer:GraphTransformObserver.apply_graph_pass",
        "patterns_are_applied": "_inductor.pattern_matcher:PatternMatcherPass.apply",
        "lowerings": "_inductor.lowering:",
        "op_is_lowered": "_inductor.graph:GraphLowering.call_function",
        "GraphLowering": "_inductor.graph:GraphLowering",
        "fusion_is_weighed": "_inductor.scheduler:Scheduler.can_fuse",
        "fusion_is_made": "_inductor.scheduler:Scheduler.fuse_two_nodes",
        "reuse_is_weighed": "_inductor.codegen.wrapper:PythonWrapperCodegen.can_reuse",
        "subsystem_is_weighed": "_inductor.compiler_bisector:CompilerBisector.disable_subsystem",
    },
    _WHERE_PRESENT: {
        "decomposition_table": "fx.experimental.proxy_tensor:CURRENT_DECOMPOSITION_TABLE",
        "object_is_built": "_inductor.cpp_builder:_run_compile_cmd",
        "gpus_are_counted": "_C:_cuda_getDeviceCount",
        "gpus_are_listed": "cuda:_device_count_nvml",
    },
}
_PLACES = {
    name: (f"torch.{place.partition(':')[0]}".rstrip("."), place.partition(":")[2])
    for table in _BY_FEATURE.values()
    for name, place in table.items()
}


class MovedError(RuntimeError):
    """This torch lacks a private name that kbisect needs."""


class WithoutDynamo:
    """A base for a dispatch mode under which nothing is compiled. torch would import Dynamo for it, taking seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _find(name: str) -> Any:
    module, path = _PLACES[name]
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def _is_there(name: str) -> bool:
    try:
        _find(name)
    except (ImportError, AttributeError):
        return False
    return True


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    if not _is_there(name):
        raise MovedError(self_check() or f"This torch lacks {'.'.join(_PLACES[name])}.")
    is_reader = name.endswith("_of")
    found = globals()[name] = operator.attrgetter(_PLACES[name][1].rpartition(".")[2]) if is_reader else _find(name)
    return found


def self_check(features: Iterable[str] = (COMPARING, COMPILING, LOCATING)) -> str:
    """Says what this torch lacks for these features, and what still works. Returns "" if it lacks nothing."""
    lacks = {each: [".".join(_PLACES[name]) for name in _BY_FEATURE[each] if not _is_there(name)] for each in features}
    broken = [f"{', '.join(names)}, which {feature} needs" for feature, names in lacks.items() if names]
    working = ["judging a command with --no-compare or --metric", *(each for each in lacks if not lacks[each])]
    if not broken:
        return ""
    return f"torch {sys.modules['torch'].__version__} lacks {'; and '.join(broken)}. Still works: {'; '.join(working)}."


def intercept(name: str, hook: Callable[..., Any], if_missing: Callable[[str], object] | None = None) -> None:
    """Wraps a function of the table once its module is imported. If torch lacks it, `if_missing` gets its name."""
    module, path = _PLACES[name]
    *owners, last = path.split(".")

    def act(found: Any) -> None:
        if _is_there(name):
            wrap(functools.reduce(getattr, owners, found), last, hook)
        elif if_missing:
            if_missing(f"{module}.{path}")

    after_import(module, act)


def untraced(function: F, with_callees: bool = True) -> F:
    """Keeps Dynamo from starting to trace in this function, without importing Dynamo, which takes seconds."""
    frames = __getattr__("frame_evaluation")
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))
    return function


def constant_to_dynamo(function: F) -> F:
    """Has Dynamo call this function while it traces, and keep it out of the graph."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def patch_traced(owner: Any, name: str, replacement: Callable[..., Any]) -> ExitStack:
    """Patches one of torch's functions so that Dynamo traces a call of it as it would have traced the original's.

    Dynamo knows those functions by identity, in tables that it builds once. A table built later finds the replacement.
    """
    undo, original = ExitStack(), getattr(owner, name)
    for kind in ("tracing_rules", "tracing_handlers") if "torch._dynamo" in sys.modules else ():
        if _is_there(kind) and original in (table := _find(kind)()):
            table[replacement] = table[original]
            undo.callback(table.pop, replacement)
    undo.enter_context(patch(owner, name, replacement))
    return undo


def run_eagerly() -> None:
    """Turns torch.compile off in this process."""
    after_import("torch._dynamo", lambda _: eagerly())


def eagerly() -> ExitStack:
    """Turns torch.compile off until the result is closed, and leaves what Dynamo has compiled as it is."""
    undo, own = ExitStack(), sys.modules[__name__]
    if "torch._dynamo" in sys.modules:
        undo.callback(own.set_stance, own.set_stance(own.Stance("force_eager")))
    return undo


def has_compiled() -> bool:
    return "torch._dynamo" in sys.modules and bool(sys.modules[__name__].counters["stats"]["unique_graphs"])


def without_dispatch_modes() -> AbstractContextManager[Any]:
    own = sys.modules[__name__]
    return own.disable_dispatch_modes() if own.dispatch_mode_count() else nullcontext()


def is_op(value: Any) -> bool:
    own = sys.modules[__name__]
    return isinstance(value, (own.OpOverload, own.OpOverloadPacket))


def uncompiled(module: Any) -> Any:
    """Returns the module that torch.compile has wrapped, or else this one."""
    return getattr(module, "_orig_mod", module)


def uncompiled_name(name: str) -> str:
    """Returns a weight's or a module's name as it is without torch.compile, FSDP and checkpointing."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def flat_pieces(flat: Any) -> list[tuple[str, Any, tuple[int, ...], slice, int]]:
    """Returns the weights of which this rank's shard of an FSDP1 flat weight holds some, or none for any other weight.

    Each comes as its name, its own parameter if it has one, its shape, its place in the shard, and its first element.
    """
    places = getattr(flat, "_shard_param_infos", ())
    return [
        (
            flat._fqns[number],
            flat._params and flat._params[number],
            tuple(flat._shapes[number]),
            slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard),
            place.intra_param_start_idx,
        )
        for number, place in enumerate(places)
        if place.in_shard
    ]


def is_flattened(weight: Any) -> bool:
    """Tells whether FSDP1 manages this weight."""
    return bool(getattr(weight, "_fsdp_flattened", False))


def has_own_reduction(ddp: Any) -> bool:
    """Tells whether a DDP wrapper has been given a hook, with which its ranks may drift apart by design."""
    return bool(getattr(ddp, "_comm_hooks", None))


def scale_of(scaler: Any) -> Any:
    """Returns a loss scaler's scale as a tensor, which unlike `get_scale` does not wait for the device."""
    return scaler._scale


def overload_in(custom_op: Any) -> Any:
    return custom_op._opoverload


def written_backward(node: Any) -> Any:
    """Returns the Python function that a node of autograd's graph runs, of an autograd function or a custom op."""
    if (kind := getattr(node, "_forward_cls", None)) is None:
        return None
    ops = __getattr__("custom_ops").items() if kind.__name__.startswith(GENERATED_FUNCTION) else ()
    return next((op._backward_fn for name, op in ops if f"_{name.replace('::', '_')}_" in kind.__name__), kind.backward)
