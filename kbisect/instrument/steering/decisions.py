"""What the compiler decides, and which of its decisions a trial lets stand."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_MODULE_NOISE = re.compile(r"^[LG]\[[^]]*\]|\._modules|\._orig_mod|[]'\"]")
_INSTRUMENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Step(IntEnum):
    """The compiler's pipeline, in order."""

    CACHE = 0  # no part of the pipeline, but a way round it
    DYNAMO = 1
    BACKEND = 2  # one that is not Inductor
    AOT = 3
    AOT_PASS = 4
    DECOMPOSITION = 5
    INDUCTOR = 6
    EARLY_PASS = 7  # and patterns, before the graph is split into forward and backward
    GRAPH = 8  # the forward or the backward one goes to code generation
    LATE_PASS = 9
    LOWERING = 10
    FUSION = 11
    CODEGEN = 12


class Place(NamedTuple):
    file: str
    line: int
    module: str


@dataclass
class Decision:
    step: int
    kind: str = ""  # like the name, empty where a whole graph goes through a stage
    name: str = ""
    graph: str = ""  # Dynamo's number for it, such as 0/1
    direction: str = ""  # forward or backward, once they are apart
    places: list[Place] = field(default_factory=list)
    is_dynamic: bool = False  # the graph has symbolic sizes or scalars
    is_void: bool = False  # it was announced, and then changed nothing
    changed: list[Place] = field(default_factory=list)  # by a pass, which says nothing of them beforehand

    @property
    def key(self) -> str:
        """A hash that identifies the decision. Unlike a running number, it is the same when an earlier one is off."""
        parts = [int(self.step), self.kind, self.name, self.graph, self.direction, sorted(map(list, self.places))]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


@dataclass
class Steering:
    """How a job compiles. The default is as the workload says, with the graph caches off."""

    lists: bool = False
    only: list[str] | None = None  # the keys of the decisions that stand
    passes: list[str] = field(default_factory=list)  # the keys of all listed passes; any other changes nothing
    last_step: int | None = None  # every decision up to here stands, and no other
    lines: list[str] = field(default_factory=list)  # Python to run first
    caches: list[str] = field(default_factory=list)  # the graph caches to turn on
    cache_folder: str = ""  # in the scratch folder, for graphs that outlast the job
    recompiles: bool = False  # on each call, whatever the guards say
    captures: str = ""  # a graph to save with its inputs
    capture_file: str = ""

    @property
    def steers(self) -> bool:
        return self.only is not None or self.last_step is not None


class Decider:
    def __init__(self, steering: Steering, tell: Callable[[Decision], object]) -> None:
        self.steering, self._tell = steering, tell
        self._only, self._passes = set(steering.only or ()), set(steering.passes)
        self._told: set[str] = set()

    def allows(self, decision: Decision) -> bool:
        key = decision.key
        if self.steering.lists and key not in self._told:
            self._told.add(key)
            self._tell(decision)
        if self.steering.last_step is not None:
            return decision.step <= self.steering.last_step
        is_unlisted_pass = decision.kind == "pass" and decision.step > Step.AOT_PASS and key not in self._passes
        return self.steering.only is None or key in self._only or is_unlisted_pass

    @contextmanager
    def tentatively(self, decision: Decision) -> Iterator[Decision]:
        """Yields a copy of a decision to put the outcome in. `allows` tells it first, as the compiler may die of it."""
        is_new, outcome = decision.key not in self._told, replace(decision)
        yield outcome
        if self.steering.lists and is_new and outcome != decision:
            if outcome.is_void:
                self._told.discard(decision.key)
            self._tell(outcome)


def current_graph() -> str:
    compile_id = sys.modules["torch"]._guards.CompileContext.current_compile_id()
    return "" if compile_id is None else str(compile_id)


def places_of(metas: Iterable[dict[str, Any]]) -> list[Place]:
    """Returns, for each node's `meta`, the innermost line that is neither torch's nor kbisect's."""
    library = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    places: dict[Place, None] = {}
    for meta in metas:
        frames = [each for each in _FRAME.findall(meta.get("stack_trace") or "") if not each[0].startswith(library)]
        modules = list((meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}).values())
        module = _MODULE_NOISE.sub("", str(modules[-1][0])).replace("[", ".").strip(".") if modules else ""
        for file, line in [each for each in frames if not each[0].startswith(_INSTRUMENT)][-1:]:
            places[Place(file, int(line), module)] = None
    return list(places)
