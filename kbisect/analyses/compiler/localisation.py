"""Tracing a failure to its place in the compiler, and finding a workaround for it."""

import linecache
import os
from dataclasses import replace
from typing import Any

from kbisect.analyses.compiler.descent import Descent, Failure, Pipeline
from kbisect.analyses.compiler.reduction import Reduction
from kbisect.instrument.steering.caches import CACHES
from kbisect.instrument.steering.decisions import Decision, Place, Step
from kbisect.model.changes import STATIC_SHAPES_LINES
from kbisect.model.sections import Location, Named, SourceLine
from kbisect.model.trial import Trial

_NO_DECOMPOSITION = ["decomposition.decompositions.pop(op, None)", "decomposition.fast_random_decomps.cache_clear()"]
_DYNAMIC = Decision(Step.DYNAMO, "dynamic_shapes", "dynamic shapes")
_ASKING = "Inside the compiler. Trying {}"


def workaround(decision: Decision) -> list[str]:
    """Returns the lines of Python that turn a decision off, or none if there is no way to."""
    name = decision.name
    match decision.kind:
        case "lowering" | "decomposition":
            # Inductor may have both for one op, and would go on to the other.
            return [
                f"from torch._inductor import {'decomposition, ' if decision.kind == 'decomposition' else ''}lowering",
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


class Localisation:
    """The tracing of one failure. `location` holds what is known so far, also when `go` has raised a need."""

    def __init__(self, failure: Failure, steps: int | None) -> None:
        self.failure, self._steps = failure, steps
        verdict = failure.view.verdict(failure.witness)
        self.location: Location = {
            **dict.fromkeys(("stage", "kind", "name", "graph", "source")),  # type: ignore[typeddict-item]
            "proof": [],
            "with": [],
            "workaround": [],
            "changes": failure.view.session.ids(failure.on & ~failure.view.problem.pinned),
            "status": verdict.status.value,
            "detail": verdict.detail,
            "witness": failure.witness.number,
            "remarks": [],
            "complete": False,
        }
        self.named: Decision | None = None
        self.reduction: Reduction | None = None
        self._listed: list[Decision] = []
        self._decisive: list[Decision] = []

    def go(self) -> None:
        listing = self.listing("every decision", self.failure.on)
        self._listed = listing.verdict.decisions
        if cache := self._cache():
            self._settle([cache], self._graphs[-1].graph)
        elif (descent := self._descend(listing)).needed:
            self.failure.rate, self._decisive = descent.rate, descent.decisive
            self.location["proof"] = descent.proof
            self._settle(descent.needed, descent.needed[-1].graph or self._graphs[-1].graph)
        elif descent.fails_eagerly:
            self._remark("It fails with torch.compile turned off too, so the compiler is not at fault.")
        else:
            self._remark("The failure did not show steadily enough to be traced through the compiler.")
        self.location["complete"] = True

    def listing(self, variant: str, on: int) -> Trial:
        failure = replace(self.failure, on=on)
        if not (runs := failure.runs(variant)):
            raise failure.need(variant, replace(failure.steering, lists=True), "Listing the compiler's decisions")
        return runs[0]

    @property
    def _graphs(self) -> list[Decision]:
        return [each for each in self._listed if each.step == Step.BACKEND] or [Decision(Step.BACKEND)]

    def _remark(self, text: str) -> None:
        self.location["remarks"].append(text)

    def _cache(self) -> Decision | None:
        """Returns the graph cache at fault, if any. AOTAutogradCache needs FxGraphCache, and so goes off with it."""
        blamed = None
        for cache in [each for each in self._listed if each.step == Step.CACHE][::-1]:
            if not self._cured_by(cache):
                break
            blamed = cache
        if blamed:  # it must fail twice, or a failure that came only once would blame the cache
            again = self.listing("every decision again", self.failure.on)
            first = self.listing("every decision", self.failure.on)
            self.location["proof"] = [first.number, again.number]
            return blamed if self.failure.is_shown_by(first) and self.failure.is_shown_by(again) else None
        return None

    def _descend(self, listing: Trial) -> Descent:
        descent = Pipeline(self.failure, listing).descend()
        if descent.need:
            self.location["suspects"] = len(descent.suspects)
            stages, graphs = ({words(each) for each in descent.suspects} for words in (self._stage_of, _graph_of))
            self.location["stage"] = stages.pop() if len(stages) == 1 else None
            self.location["graph"] = graphs.pop() if len(graphs) == 1 else None
            raise descent.need
        return descent

    def _cured_by(self, decision: Decision) -> list[int]:
        words, lines = f"without {decision.name}", workaround(decision)
        return self.failure.passes_with(words, _ASKING.format(words), lines) if lines else []

    def _is_necessary(self, decision: Decision) -> bool:
        return bool(self._cured_by(decision)) or decision in self._decisive or decision.step == Step.BACKEND

    def _settle(self, needed: list[Decision], graph: str) -> None:
        """Fills in the location from a set that fails. A member is named only if the workload passes without it."""
        location, last = self.location, needed[-1]
        only_graph = graph if len(self._graphs) == 1 else ""
        location["stage"], location["graph"] = self._stage_of(last), _graph_of(last) or only_graph or None
        # Torch's own backends are stages, and no decisions.
        named = [
            each for each in needed if each.name and (each.step != Step.BACKEND or self._stage_of(each) == "backend")
        ]
        candidates = named[::-1]  # the last comes first, since the program was still right before it
        is_dynamic = any(each.is_dynamic for each in self._graphs if each.graph == graph)
        others = [_DYNAMIC] if is_dynamic and last.step != Step.CACHE and self._cured_by(_DYNAMIC) else []
        if last.step in (Step.DYNAMO, Step.BACKEND) and not (candidates or others):
            self._ask_about_guards()
        candidates += others
        self._name(next(filter(self._is_necessary, candidates), None), candidates)
        if self._steps != 0 and graph and location["kind"] != "guard":
            self.reduction = Reduction(self.failure, graph, self._listed, needed, self._steps)
            self._check_on_the_smallest_graph(self.reduction, candidates)
        if candidates and not self.named:
            names = ", ".join(each.name for each in candidates)
            self._remark(
                f"No pass or lowering is blamed. The search pointed to {names}, but it fails without that too."
            )

    def _check_on_the_smallest_graph(self, reduction: Reduction, candidates: list[Decision]) -> None:
        try:
            reduction.reduce()
        finally:
            self.location["shrunk"] = reduction.summary
        if not reduction.best:
            return
        if (lines := self.location["workaround"]) and not reduction.is_cured_by(lines):
            if reduction.is_cured_by(lines, at_first=True):
                # The named decision only hid the fault, or showed it.
                cures = (each for each in candidates if workaround(each) and reduction.is_cured_by(workaround(each)))
                self._name(next((each for each in cures if self._cured_by(each)), None), candidates)
            else:  # what the graph shows by itself is something else, such as rounding
                reduction.best, self.location["shrunk"] = None, None
                return
        self.location["graph"] = self.location["graph"] or reduction.graph
        if self.named and (place := reduction.place_for(self.named)):
            self.location["source"] = self._source(place)
        self.location["shrunk"] = reduction.finished()

    def _ask_about_guards(self) -> None:
        words = "with a new graph for each call"
        if proof := self.failure.passes_with(words, _ASKING.format(words), [], recompiles=True):
            only = self._graphs[0] if len({each.graph.partition("/")[0] for each in self._graphs}) == 1 else None
            self.location["kind"], self.location["name"] = "guard", "a missing guard"
            self.location["source"] = self._source(only.places[0]) if only and only.places else None
            self.location["proof"] += proof

    def _name(self, decision: Decision | None, candidates: list[Decision]) -> None:
        location, self.named = self.location, decision
        if decision is None and location["kind"] == "guard":
            return
        location |= self._described(decision) if decision else {"kind": None, "name": None, "source": None}
        location["with"] = [self._described(each) for each in candidates if decision and each is not decision]
        proof = self._cured_by(decision) if decision else []
        location["workaround"] = workaround(decision) if decision and proof else []
        location["proof"] = sorted({*location["proof"], *proof})
        if decision and decision is not _DYNAMIC:
            location["stage"] = self._stage_of(decision)

    def _described(self, decision: Decision) -> Any:
        graph = _graph_of(decision) or self.location["graph"]
        source = self._source(decision.places[0]) if decision.places else None
        return Named(kind=decision.kind, name=decision.name, graph=graph, source=source)

    def _source(self, place: Place) -> SourceLine:
        folder = self.failure.view.source.folder
        file = os.path.relpath(place.file, folder) if place.file.startswith(f"{folder}{os.sep}") else place.file
        linecache.checkcache(path := os.fspath(folder / file))
        text = linecache.getline(path, place.line).strip()
        return SourceLine(file=file, line=place.line, module=place.module or None, text=text)

    def _stage_of(self, decision: Decision) -> str:
        if decision.step == Step.CACHE:
            return "aot" if decision.name.startswith("AOT") else "inductor"
        if decision.step == Step.BACKEND and decision.name:
            return {"eager": "dynamo", "aot_eager": "aot"}.get(decision.name, "backend")
        # The decompositions are those of Inductor's table.
        return "dynamo" if decision.step < Step.AOT else "aot" if decision.step < Step.DECOMPOSITION else "inductor"


def _graph_of(decision: Decision) -> str | None:
    return f"{decision.graph} {decision.direction}".strip() or None
