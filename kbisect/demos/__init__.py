"""Bundled hunts. Each is an ordinary hunt file or script; this module says what they are and how they should end."""

from dataclasses import dataclass

from kbisect.errors import UsageError, did_you_mean
from kbisect.model.result import Outcome, Result


@dataclass(frozen=True)
class Demo:
    file: str
    summary: str
    culprit: frozenset[str]  # only to check the search's answer; the search never sees it
    if_mended: str = ""  # for a real bug, which a later torch may not have
    is_script: bool = False  # an ordinary script, and no hunt file

    def ended_as_it_should(self, result: Result) -> bool:
        if result.outcome == Outcome.NO_FAILURE:
            return bool(self.if_mended)
        return result.outcome == Outcome.FOUND and [set(found.changes) for found in result.findings] == [self.culprit]


DEMOS = {
    "kernels": Demo(
        "kernels.py",
        "A small transformer with 49 kernel replacements, two of which are wrong only together",
        frozenset({"fused_mlp@blocks.7.mlp", "layernorm@blocks.8.norm1"}),
    ),
    "script": Demo(
        "script.py",
        "An unedited training script with ten swaps. It exits 0 and its loss falls, but one gradient is wrong",
        frozenset({"fast_gelu@torch.nn.functional.gelu"}),
        is_script=True,
    ),
    "compile": Demo(
        "compile.py",
        "A real Inductor miscompile that takes two flags, hidden among 30 harmless ones",
        frozenset({"torch._inductor.config.freezing=True", "torch._inductor.config.enable_linear_binary_folding=True"}),
        if_mended="This torch has mended the miscompile that the demo hunts (torch 2.13 has it), so nothing fails.",
    ),
    "triton": Demo(
        "masked_softmax.py",
        "Triton kernels at 16 sites on a GPU, one of which forgets the tail of a row",
        frozenset({"softmax@5.3"}),
    ),
}


def find_demo(name: str) -> Demo:
    if name not in DEMOS:
        raise UsageError(f"There is no demo {name!r}.{did_you_mean(name, DEMOS)} The demos are: {', '.join(DEMOS)}.")
    return DEMOS[name]
