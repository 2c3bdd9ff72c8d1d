"""Watching torch.compile at work, and keeping its files out of the user's caches."""

from __future__ import annotations

import hashlib
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from .hooks import after_import

_FALLBACKS = {"hit config.": "the recompile limit was reached", "WON'T CONVERT": "a compile error was suppressed"}


def share_toolchain(folder: str) -> None:
    """Precompiled headers and probes of the CPU hold nothing of any model, so all trials share them."""

    def move_headers(codecache: Any) -> None:
        codecache._HEADER_DIR = os.path.join(folder, "headers")
        codecache._HEADER_LOCK_DIR = os.path.join(folder, "headers", "locks")

    def remember_probes(module: Any) -> None:
        probe = module.VecISA.check_build

        def check_build(isa: Any, code: str) -> bool:
            question = code + module._get_isa_dry_compile_fingerprint(isa.build_arch_flags())
            answer = os.path.join(folder, f"builds-{hashlib.sha256(question.encode()).hexdigest()[:16]}")
            # Only a yes is kept: a no may have come from a flag of this one trial.
            if not os.path.exists(answer) and probe(isa, code):
                os.makedirs(answer, exist_ok=True)
            return os.path.exists(answer)

        module.VecISA.check_build = check_build

    after_import("torch._inductor.cpp_builder", build_atomically)
    after_import("torch._inductor.codecache", move_headers)
    after_import("torch._inductor.cpu_vec_isa", remember_probes)


def build_atomically(builder: Any) -> None:
    """Inductor trusts any file that exists, so a trial killed in mid-build would make later ones fail."""
    run = getattr(builder, "_run_compile_cmd", None)
    if run is None:
        return

    def _run_compile_cmd(cmd_line: str, cwd: str) -> None:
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

    builder._run_compile_cmd = _run_compile_cmd


def around_each_compile(before: Callable[[], None], after: Callable[[], None]) -> None:
    def register(dynamo: Any) -> None:
        handler = dynamo.callback_handler
        start, end = handler.run_start_callbacks, handler.run_end_callbacks

        # Not registered as callbacks: torch._dynamo.reset() would forget those.
        def run_start_callbacks(*arguments: Any) -> None:
            before()
            start(*arguments)

        def run_end_callbacks(*arguments: Any) -> None:
            end(*arguments)
            after()

        handler.run_start_callbacks, handler.run_end_callbacks = run_start_callbacks, run_end_callbacks

    after_import("torch._dynamo", register)


class CompileWatch:
    """Counts graphs and breaks, notes silent fallbacks to eager, and records which flags were read."""

    def __init__(self) -> None:
        self.compiles = 0
        self.fallbacks: list[str] = []
        self.reads: set[str] = set()
        self._copying = 0
        around_each_compile(self._count, lambda: None)
        after_import("torch._dynamo.convert_frame", self._listen)
        after_import("torch.utils._config_module", self._record_reads)

    def summary(self) -> dict[str, Any]:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return {
            "compiles": self.compiles,
            "graphs": counters.get("stats", {}).get("unique_graphs", 0),
            "breaks": sum(counters.get("graph_break", {}).values()),
            "fallbacks": self.fallbacks,
            "is_cacheable": "torch._inductor.config.fx_graph_cache" in self.reads,
        }

    def _count(self) -> None:
        self.compiles += 1

    def _listen(self, convert_frame: Any) -> None:
        """By wrapping the call, since a script may have turned Dynamo's warnings off."""
        warn = convert_frame.log.warning

        def warning(message: Any, *arguments: Any, **keywords: Any) -> None:
            self.fallbacks += [
                why for words, why in _FALLBACKS.items() if words in str(message) and why not in self.fallbacks
            ]
            warn(message, *arguments, **{"stacklevel": 2, **keywords})

        convert_frame.log.warning = warning

    def _record_reads(self, module: Any) -> None:
        read, copy_all = module.ConfigModule.__getattr__, module.ConfigModule._get_dict

        def __getattr__(config: Any, name: str) -> Any:
            if not self._copying:
                self.reads.add(f"{config.__name__}.{name}")
            return read(config, name)

        def _get_dict(*arguments: Any, **keywords: Any) -> Any:
            self._copying += 1  # a copy of every flag, for a log or a cache key, says nothing about any of them
            try:
                return copy_all(*arguments, **keywords)
            finally:
                self._copying -= 1

        module.ConfigModule.__getattr__, module.ConfigModule._get_dict = __getattr__, _get_dict
