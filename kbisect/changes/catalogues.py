"""The flags that kbisect offers by itself: those that may cure a miscompile, and those that a fuzz samples."""

import importlib
import random
import re
import types
import typing
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, Literal

from kbisect.changes.flags import flags_of, resolve
from kbisect.errors import UsageError
from kbisect.instrument.flags import config_entries
from kbisect.model.changes import Flag, full_flag_name, short_flag_name
from kbisect.model.options import FuzzSettings

# The cures. The search prefers whatever comes first. None of them gives up on compiling.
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
# Never sampled, whatever the user includes: they contact a service, write outside the session, or start processes.
_UNSAFE = re.compile(
    r"remote|upload|manifold|scuba|redis|justknob|fbcode|(?:^|[._])(?:path|dir|file|filename|folder|directory|url|home)s?(?:$|[._])"
    r"|thread|worker|subproc|parallel_compile|pipeline_max_autotune|multi_device|(?:^|[._])(?:num_)?proc(?:ess)?(?:es|s)?(?:$|[._])"
    r"|^trace\.|^aot_inductor|save|dump|cprofile|profil|repro|minif|record|(?<!epi)(?<!pro)log|precompile_headers|caching_precompile|pgo|cache|debug_partitioner"
)
# Not sampled unless the user names them: they fail by design or without a process group, ask for other results, or
# give up on compiling.
_NOISY = re.compile(
    r"TESTING_ONLY|TYPE_CHECKING|^distributed_|_or_error$|vec_isa_ok|"
    r"(?:^|\.)_|^test_configs|for_testing|unsafe|nan_asserts|fast_math|^disable$|suppress_errors|disable_cpp_codegen"
    r"|(?:^|[._])(?:error|raise|fail)_(?:on|if)|recompile_limit|cache_size_limit|^(?:cpu|cuda|tpu|xpu)_backend$|annotate_training"
    r"|^(?:cutlass|rocm|xpu|halide|cuda|lookup_table)\.|fx_wrapper|autoheuristic|benchmark_(?:kernel|harness)|^bisect|inject_"
)
_RANDOM_VALUES = 3


def cure_flags() -> list[Flag]:
    """Returns the catalogue's cures that this torch has, and that are not its default already."""
    flags = []
    for name, value in _CATALOGUE.items():
        flag = Flag(name, value)
        with suppress(UsageError):
            if resolve(flag.dotted_name).get() != value:
                flags.append(flag)
    return flags


def space_flags(settings: FuzzSettings, seed: int) -> list[Flag]:
    rng = random.Random(seed) if settings.get("sampling") == "random" else None
    overrides = [flag for assignment in settings.get("overrides", []) for flag in flags_of(assignment)]
    pinned = [flag for assignment in settings.get("pins", []) for flag in flags_of(assignment)]
    chosen = {flag.dotted_name for flag in overrides + pinned}
    included, excluded = settings.get("include", []), settings.get("exclude", [])
    flags, names = [], []
    for module in settings.get("configs") or ["inductor"]:
        config = _config_module(module)
        for key, entry in config_entries(config).items():
            name = f"{config.__name__}.{key}"
            names.append((name, key))
            if entry.alias or getattr(entry, "deprecated", False) or name in chosen or _UNSAFE.search(key):
                continue
            if _matches(name, key, excluded) or (included and not _matches(name, key, included)):
                continue
            if _NOISY.search(key) and not {name, short_flag_name(name), key} & set(included):
                continue
            flags += [Flag(name, value) for value in _sampled(entry.value_type, getattr(config, key), rng)]
    for glob in included + excluded:
        if not any(_matches(name, key, [glob]) for name, key in names):
            raise UsageError(f"{glob!r} matches no flag of the fuzzed config modules.")
    if not flags and not overrides:
        raise UsageError("No flag is left to fuzz. Flags that contact a service or write files are never sampled.")
    return flags + overrides


def _config_module(name: str) -> Any:
    full = full_flag_name(f"{name}.").rstrip(".")
    try:
        module = importlib.import_module(full)
    except ImportError as error:
        raise UsageError(
            f"Cannot import the config module {name!r}: {error}. Try inductor, dynamo or functorch."
        ) from None
    if not config_entries(module):
        raise UsageError(f"{name} is no torch config module: it was not made by install_config_module.")
    return module


def _matches(name: str, key: str, globs: list[str]) -> bool:
    return any(fnmatchcase(each, glob) for glob in globs for each in (name, short_flag_name(name), key))


def _sampled(kind: Any, default: Any, rng: random.Random | None) -> list[Any]:
    """Returns values to try for a flag. Without `rng`: all others of a finite type, and one other of the rest."""
    values: list[Any] = []
    for value in _candidates(kind, default, rng):
        alike = (known for known in [default, *values] if isinstance(value, bool) == isinstance(known, bool))
        if not any(value == known for known in alike):
            values.append(value)
    return values


def _candidates(kind: Any, default: Any, rng: random.Random | None) -> list[Any]:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return list(arguments)
    if origin in (typing.Union, types.UnionType):
        return [value for option in arguments for value in _candidates(option, default, rng)]
    if kind is bool:
        return [True, False]
    if kind is type(None):
        return [None]
    if kind in (int, float):
        return _numbers(kind, default, rng)
    if origin in (list, tuple, set, dict) and isinstance(default, origin | None):
        return [value for value in _containers(origin, arguments, default or origin(), rng) if value or default]
    return []  # free text, functions and objects have no values that can be guessed


def _numbers(kind: type, default: Any, rng: random.Random | None) -> list[Any]:
    """Returns the default scaled by powers of two, which keeps alignments and block sizes legal."""
    if isinstance(default, bool) or not isinstance(default, int | float) or default <= 0:
        return [kind(2 ** rng.randrange(7)) for _ in range(_RANDOM_VALUES)] if rng else []
    if rng:
        factors = [2.0**power for power in rng.sample([-3, -2, -1, 1, 2, 3], _RANDOM_VALUES)]
    else:
        factors = [0.5 if default > 1 or kind is float else 2]
    scaled = [min(default * factor, 1.0) if kind is float and default <= 1 else default * factor for factor in factors]
    return [max(1, int(value)) if kind is int else value for value in scaled]


def _containers(origin: Any, arguments: tuple[Any, ...], default: Any, rng: random.Random | None) -> list[Any]:
    items = list(default.items() if origin is dict else sorted(default, key=repr) if origin is set else default)
    if not all(isinstance(item, bool | int | float | str) for item in (default.values() if origin is dict else items)):
        return []
    if origin is dict:
        flipped = [{**default, key: not value} for key, value in items if isinstance(value, bool)]
        return rng.sample(flipped, min(len(flipped), _RANDOM_VALUES)) if rng else flipped[:1]
    if origin is tuple and arguments and ... not in arguments:
        return []
    more = [value for value in _candidates(arguments[0], None, rng) if value not in items] if arguments else []
    if rng:
        return [origin(item for item in items + more if rng.random() < 0.5) for _ in range(_RANDOM_VALUES)]
    return [origin(items + more[:1]) if more else origin(items[:-1])]
