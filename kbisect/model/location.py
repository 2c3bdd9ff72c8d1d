"""A failure's place in the compiler, as the JSON result has it. What trials did not prove is null."""

from typing import NotRequired, TypedDict


class SourceLine(TypedDict):
    file: str
    line: int
    module: str | None
    text: str


class Named(TypedDict):
    kind: str | None
    name: str | None
    graph: str | None
    source: SourceLine | None


class ShrunkGraph(TypedDict, total=False):
    ops: int
    captured_ops: int
    steps: int
    function: str
    script: str  # empty if it needs a file of tensors
    code: str  # what Inductor generates for it
    out_of_budget: bool


Location = TypedDict(
    "Location",
    {
        "stage": str | None,
        "kind": str | None,
        "name": str | None,
        "graph": str | None,
        "source": SourceLine | None,
        "proof": list[int],
        "with": list[Named],  # further decisions that are needed together
        "workaround": list[str],
        "changes": list[str],  # the culprit that was on
        "status": str,
        "detail": str,
        "witness": int,
        "remarks": list[str],
        "complete": bool,
        "suspects": NotRequired[int],  # while it is being narrowed
        "shrunk": NotRequired[ShrunkGraph | None],
    },
)
