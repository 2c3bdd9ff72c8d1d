"""Five more public pytorch/pytorch bugs, rewritten small. They show on torch 2.13, on a CPU.

Each case passes in eager and fails under torch.compile on the stock config. The truths (`stage`, `blame` and `line`)
are model-labelled, each confirmed by patching torch.

    python more_compiler_bugs.py NAME                            exits 1 if the bug shows
    MORE_CASE=NAME kbisect run --locate --json more_compiler_bugs.py
"""

import os
import sys

import torch
from compiler_bugs import Case, differences, hunt_for


def add_positions(tokens):
    """189518: the pattern that turns a cumsum of a constant into an arange drops the dtype that cumsum was given."""
    steps = torch.full(tokens.shape, 2.5)
    positions = steps.cumsum(-1, dtype=torch.int64)
    return tokens.tanh() + positions


def blank_like(features):
    """196467: Dynamo writes a torch.Size into the graph as a tuple, which torch.Tensor takes for data, not a shape."""
    active = features.relu()
    blank = torch.Tensor(active.shape)
    return blank.fill_(0.5) * active.sum()


def splice_and_reset(history, recent):
    """198094: the reinplace pass puts a scatter's result in an input's buffer, which a later write then overwrites."""
    fresh = recent.sigmoid()
    spliced = history.slice_scatter(fresh, dim=1, start=5)
    history.fill_(-1)
    return spliced


def boost_bursts(signal):
    """198102: functionalization undoes an unfold with unfold_backward, which zeroes what lies between the windows."""
    wave = signal.cos()
    bursts = wave.unfold(-1, 2, 4)
    bursts.mul_(3)
    return wave + 1


def brightest_row(images):
    """193751: the argmax lowering gives an index in memory order when it reads a computed channels-last value."""
    brightness = images.abs().mean(-1)
    winner = brightness.argmax()
    return winner + 1


CASES = {
    "add_positions": Case(
        add_positions,
        lambda: (torch.randn(3, 7),),
        stage="inductor",
        blame=["cumsum"],
        line="steps.cumsum(-1",
    ),
    "blank_like": Case(
        blank_like,
        lambda: (torch.randn(3, 5),),
        stage="dynamo",
        blame=["torch.size", "sizevariable", "torch.tensor"],
        line="torch.Tensor(active.shape)",
    ),
    "splice_and_reset": Case(
        splice_and_reset,
        lambda: (torch.randn(3, 8), torch.randn(3, 3)),
        stage="inductor",
        blame=["reinplac", "scatter"],
        line="history.slice_scatter(fresh",
    ),
    "boost_bursts": Case(
        boost_bursts,
        lambda: (torch.randn(3, 14),),
        stage="aot",
        blame=["unfold", "functionaliz"],
        line="wave.unfold(-1, 2, 4)",
    ),
    "brightest_row": Case(
        brightest_row,
        lambda: (torch.randn(2, 5, 6, 7).contiguous(memory_format=torch.channels_last),),
        stage="inductor",
        blame=["argmax"],
        line="brightness.argmax()",
    ),
}


def main(name):
    import torch._functorch.config
    import torch._inductor.config

    # A graph from an earlier run would hide a cure.
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    found = differences(CASES[name])
    print("\n".join(found) or "compiled and eager agree")
    return 1 if found else 0


if "MORE_CASE" in os.environ:  # compiler_bugs looks CASE up among its own cases
    hunt = hunt_for(CASES[os.environ["MORE_CASE"]])

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CASES:
        print("Name one of:", *CASES, file=sys.stderr)
        sys.exit(2)
    sys.exit(main(sys.argv[1]))
