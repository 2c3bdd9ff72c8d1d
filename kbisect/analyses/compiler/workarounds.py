"""Lines that turn one kind of decision off, and leave the rest compiled."""

from kbisect.instrument.steering.caches import CACHES
from kbisect.instrument.steering.decisions import Decision, Step
from kbisect.model.changes import STATIC_SHAPES_LINES

_NO_DECOMPOSITION = ["decomposition.decompositions.pop(op, None)", "decomposition.fast_random_decomps.cache_clear()"]


def workaround(decision: Decision) -> list[str]:
    """Empty where there is none."""
    name = decision.name
    match decision.kind:
        case "lowering" | "decomposition":
            # Inductor may have both for one op, and would go on to the other.
            return [
                f"from torch._inductor import {'decomposition, ' * (decision.kind == 'decomposition')}lowering",
                f"op = torch.ops.{name}",
                *(_NO_DECOMPOSITION if decision.kind == "decomposition" else []),
                "lowering.lowerings[op] = lowering.fallback_handler(op)",
            ]
        case "cache":
            return _flags(CACHES[name].config, f"{CACHES[name].key} = False")
        case "dynamic_shapes":
            return STATIC_SHAPES_LINES
        case "pass" if decision.step == Step.AOT_PASS:
            return _flags("torch._functorch.config", f"{name} = False")
        case "pass" if decision.step > Step.AOT_PASS:
            return _inductor(f"disabled_passes = {name!r}")
        case "pattern":
            return _inductor("pattern_matcher = False")
        case "fusion":
            return _inductor("max_fusion_size = 1")
        case "codegen" if decision.places:
            return _inductor("allow_buffer_reuse = False", "inplace_buffers = False")
    return []


def _inductor(*assignments: str) -> list[str]:
    return _flags("torch._inductor.config", *assignments)


def _flags(config: str, *assignments: str) -> list[str]:
    return [f"import {config}", *(f"{config}.{assignment}" for assignment in assignments)]
