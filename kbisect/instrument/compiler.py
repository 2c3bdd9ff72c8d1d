"""Watching torch.compile at work, and keeping its files out of the user's caches."""

from __future__ import annotations

import hashlib
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from . import internals
from .patches import after_import, patch

_FALLBACKS = {"hit config.": "the recompile limit was reached", "WON'T CONVERT": "a compile error was suppressed"}


def share_toolchain(folder: str) -> None:
    """Has all trials share precompiled headers and probes of the CPU, which hold nothing of any model."""

    def move_headers(codecache: Any) -> None:
        patch(codecache, "_HEADER_DIR", os.path.join(folder, "headers"))
        patch(codecache, "_HEADER_LOCK_DIR", os.path.join(folder, "headers", "locks"))

    def check_build(probe: Callable[..., bool], isa: Any, code: str) -> bool:
        question = code + internals.cpu_probe_key(isa.build_arch_flags())
        answer = os.path.join(folder, f"builds-{hashlib.sha256(question.encode()).hexdigest()[:16]}")
        # Only a yes is kept: a no may have come from a flag of this one trial.
        if not os.path.exists(answer) and probe(isa, code):
            os.makedirs(answer, exist_ok=True)
        return os.path.exists(answer)

    internals.intercept("object_is_built", build_atomically)
    internals.intercept("cpu_is_probed", check_build)
    after_import("torch._inductor.codecache", move_headers)


def build_atomically(run: Callable[[str, str], None], cmd_line: str, cwd: str) -> None:
    """Builds under another name, then renames. Inductor trusts any file that exists, even a killed build's."""
    words = shlex.split(cmd_line)
    if "-o" not in words[:-1]:
        run(cmd_line, cwd)
        return
    place = words.index("-o") + 1
    folder, name = os.path.split(os.path.join(cwd, words[place]))
    words[place] = draft = os.path.join(folder, f"draft-{os.getpid()}-{name}")
    run(shlex.join(words), cwd)
    if os.path.exists(draft):
        os.replace(draft, os.path.join(folder, name))


def around_each_compile(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Has `before` and `after` called round each compile. As Dynamo's callbacks, they would be lost in a reset."""
    internals.intercept("compile_starts", lambda start, *arguments: (before(), start(*arguments)))
    internals.intercept("compile_ends", lambda end, *arguments: (end(*arguments), after()))


class CompileWatch:
    """Counts graphs and breaks, notes silent fallbacks to eager, and records which flags were read."""

    def __init__(self) -> None:
        self.compiles = 0
        self.fallbacks: list[str] = []
        self.reads: set[str] = set()
        self._copying = False
        around_each_compile(self._count, lambda: None)
        internals.intercept("dynamo_warns", self._warn)  # and not a handler, since a script may turn warnings off
        internals.intercept("flag_is_read", self._read)
        internals.intercept("flags_are_copied", self._copy)

    def summary(self) -> dict[str, Any]:
        counters = internals.counters if "torch._dynamo" in sys.modules else {}
        return {
            "compiles": self.compiles,
            "graphs": counters.get("stats", {}).get("unique_graphs", 0),
            "breaks": sum(counters.get("graph_break", {}).values()),
            "fallbacks": self.fallbacks,
            "is_cacheable": "torch._inductor.config.fx_graph_cache" in self.reads,
        }

    def _count(self) -> None:
        self.compiles += 1

    def _warn(self, warn: Callable[..., None], message: Any, *arguments: Any, **keywords: Any) -> None:
        for sign, why in _FALLBACKS.items():
            if sign in str(message) and why not in self.fallbacks:
                self.fallbacks.append(why)
        warn(message, *arguments, **{"stacklevel": 3, **keywords})

    def _read(self, read: Callable[..., Any], config: Any, name: str) -> Any:
        if not self._copying:
            self.reads.add(f"{config.__name__}.{name}")
        return read(config, name)

    def _copy(self, copy_all: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Copies every flag, as for a log or a cache key, without counting any as read."""
        with patch(self, "_copying", True):
            return copy_all(*arguments, **keywords)
