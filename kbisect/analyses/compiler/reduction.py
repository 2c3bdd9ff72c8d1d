"""Shrinking a captured graph, by steps that each run one smaller form of it without the workload.

Each step runs the very script that would be the repro.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from kbisect.analyses.compiler.descent import Failure
from kbisect.engine.fingerprints import digest
from kbisect.engine.parts import ReproContext
from kbisect.engine.view import JobNeeded
from kbisect.instrument.steering.decisions import Decision, Place, Steering, Step
from kbisect.model.sections import GraphForm, ShrunkGraph
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Job, JobState, Worker
from kbisect.repro.script import Script
from kbisect.search.model import Request
from kbisect.search.shrink import FAILS, OTHER, PASSES, Variation, reduce, smallest_sizes

_STEPS_BY_DEFAULT, _SECONDS_BY_DEFAULT = 150, 240.0
_RINGS = (0, 2, 8)  # how far round the blamed lines to look before the whole graph is tried


@dataclass(kw_only=True)
class OutlineGraph(Job[Verdict]):
    is_trial, is_instrumented, compiles = False, True, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.compiler import child

        return child.outline(worker)


@dataclass(kw_only=True)
class TryGraph(Job[Verdict]):
    form: GraphForm
    keeps_text: bool = False
    is_trial, is_instrumented, compiles = False, True, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.compiler import child

        return child.try_form(worker, self.form, self.keeps_text)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if verdict := state.verdict:
            reached = state.progress.get("graph")
            if reached is None:  # it failed in eager
                verdict = Verdict(Status.INVALID, verdict.detail)
            report = reached.verdict.graph if reached else {}
            state.verdict = replace(verdict, graph=report, traceback="", frames=[], compile={})
        return super().trials(state)


class _OutOfBudgetError(Exception):
    pass


class Reduction:
    def __init__(
        self, failure: Failure, graph: str, listed: list[Decision], needed: list[Decision], steps: int | None
    ) -> None:
        self._failure, self._view, self._steps, self.graph = failure, failure.view, steps, graph
        self._blamed = [place for each in needed if each.step != Step.BACKEND for place in each.places]
        self._is_named = any(each.name for each in needed)
        own = [each for each in listed if each.graph == graph]
        self._is_dynamic = any(each.is_dynamic for each in own)
        self._has_backward = any(each.direction == "backward" for each in own) or self._view.has_backward
        blames_a_cache = needed[-1].step == Step.CACHE
        self._caches = [each.name for each in listed if each.step == Step.CACHE] if blames_a_cache else []
        self._file = f"graph-{digest([graph, hex(failure.on)])}"
        steering = Steering(last_step=int(Step.DYNAMO), captures=graph, capture_file=self._file)
        self._capture = failure.need(f"saving graph {graph}", steering, "Saving the graph that fails")
        assert self._capture.job is not None
        self._capture.job.leaves = self._file
        self._spent: dict[str, float] = {}
        self._first: GraphForm | None = None
        self._signature = ""
        self._is_out_of_budget = False
        self.best: GraphForm | None = None

    @property
    def summary(self) -> ShrunkGraph | None:
        if self.best is None:
            return None
        return ShrunkGraph(ops=len(self.best.ops), captured_ops=len(self._places), steps=len(self._spent))

    def reduce(self) -> None:
        """Shrinks the graph into `best`, which stays None if the graph does not fail by itself."""
        self._view.require(self._capture)
        outline = self._ask("outline", OutlineGraph()).graph
        self._places = [Place(str(file), int(line), str(module)) for file, line, module in outline.get("places", [])]
        if not self._places:
            return
        try:
            whole = GraphForm([], is_dynamic=self._is_dynamic, flags=outline["flags"], has_backward=self._has_backward)
            if any(map(self._take, self._starts(whole, outline["reads"]))):
                self._first = self.best
                self._shrink(outline["calls"])
        except _OutOfBudgetError:
            self._is_out_of_budget = True

    def is_cured_by(self, lines: list[str], at_first: bool = False) -> bool:
        form = self._first if at_first else self.best
        assert form is not None
        return self._run(replace(form, workaround=lines)).status == Status.PASS

    def place_for(self, decision: Decision) -> Place | None:
        """Returns the first line that the decision touches and the smallest graph needs, or else the graph's last."""
        kept = [self._places[op] for op in (self.best.ops if self.best else []) if self._places[op].file]
        shared = [place for each in decision.places or decision.changed for place in kept if _is_same(place, each)]
        if shared:
            return shared[0]
        return kept[-1] if kept and not decision.places and not self._is_out_of_budget else None

    def finished(self) -> ShrunkGraph | None:
        assert self.best is not None
        assert self.summary is not None
        graph = self._run(self.best, keeps_text=True).graph
        script = "" if graph.get("needs_file") else graph.get("script", "")
        texts = ShrunkGraph(function=graph.get("function", ""), script=script, code=graph.get("code", ""))
        return self.summary | texts | ({"out_of_budget": True} if self._is_out_of_budget else {})

    def scripts(self, context: ReproContext) -> Iterator[Script]:
        if self.best is None:
            return
        verdict, tensors = self._run(self.best, keeps_text=True), None
        if verdict.graph.get("needs_file"):
            assert self._capture.job is not None
            context.run(self._capture.job, self._failure.on)
            job = replace(self._prepared(TryGraph(form=self.best, keeps_text=True)), leaves="tensors.pt")
            context.run(job, self._failure.on)
            tensors = context.path_of(job.leaves)
        if text := verdict.graph.get("script"):
            framing = context.framing(self._failure.on)._replace(after_torch=[])  # it sets its own flags
            yield Script("torch alone", body=[text], tensors=tensors).framed(framing, verdict)

    def _starts(self, whole: GraphForm, reads: list[list[int]]) -> Iterator[GraphForm]:
        near = {op for op, place in enumerate(self._places) if any(_is_same(place, each) for each in self._blamed)}
        sets = []
        for ring in range(_RINGS[-1] + 1 if near else 0):
            sets += [sorted(near)] if ring in _RINGS else []
            near = near.union(*(reads[op] for op in near), (op for op, read in enumerate(reads) if near & set(read)))
        sets.append(list(range(len(reads))))
        # Strict limits need a named decision, since only its workaround can tell a faint fault from rounding.
        for is_strict in (False, True) if self._is_named else (False,):
            yield from (replace(whole, ops=ops, is_strict=is_strict) for ops in sets)

    def _shrink(self, calls: int) -> None:
        def take(**changes: object) -> bool:
            assert self.best is not None
            form = replace(self.best, **changes)  # type: ignore[arg-type]
            return form == self.best or self._take(form)

        if calls > 1 and not take(calls="last", is_dynamic=False):
            take(calls="last")
        take(real=[])
        take(flags=[])
        take(has_backward=False)
        assert self.best is not None
        reduce(self.best.ops, lambda ops: take(ops=ops))
        take(is_dynamic=False)
        reduce(self.best.flags, lambda flags: take(flags=flags))
        about = self._run(self.best).graph
        if about.get("has_layouts"):
            take(has_layouts=False)
        if self.best.real is None and not take(real=[]):
            reduce(about.get("inputs", []), lambda real: take(real=real))

        def outcome_of(variation: Variation) -> str:
            sizes = [pair for pair in zip(about["sizes"], variation.sizes, strict=True) if pair[0] != pair[1]]
            assert self.best is not None
            status = self._run(replace(self.best, sizes=sizes), is_budgeted=True).status
            return FAILS if take(sizes=sizes) else PASSES if status == Status.PASS else OTHER

        smallest_sizes(about.get("sizes", []), outcome_of)

    def _take(self, form: GraphForm) -> bool:
        verdict, witness = self._run(form, is_budgeted=True), self._view.verdict(self._failure.witness)
        if self._signature:
            is_alike = verdict.signature == self._signature
        elif witness.status in (Status.CRASH, Status.TIMEOUT):
            is_alike = verdict.status == witness.status
        else:
            # A workload may well raise an error of its own at a wrong result.
            is_wrong = verdict.status == Status.WRONG_RESULT and witness.status != Status.COMPILE_ERROR
            is_alike = is_wrong or verdict.signature == witness.signature
        if is_alike:
            self.best, self._signature = form, verdict.signature
        return is_alike

    def _run(self, form: GraphForm, keeps_text: bool = False, is_budgeted: bool = False) -> Verdict:
        name = digest([asdict(form), keeps_text])
        seconds = math.inf if self._steps else _SECONDS_BY_DEFAULT
        is_spent = len(self._spent) >= (self._steps or _STEPS_BY_DEFAULT) or sum(self._spent.values()) > seconds
        if is_budgeted and is_spent and name not in self._spent:
            raise _OutOfBudgetError
        return self._ask(name, TryGraph(form=form, keeps_text=keeps_text))

    def _ask(self, name: str, job: Job[Verdict]) -> Verdict:
        request = Request(self._failure.on, "shrink", variant=f"step={self._file} {name}")
        ops = f": {len(self.best.ops)} of {len(self._places)} ops" if self.best else ""
        activity = f"Shrinking the graph{ops}, step {len(self._spent) + 1}"
        trial = self._view.require(JobNeeded(request, self._prepared(job), activity, first=self._capture))
        self._spent[name] = trial.seconds
        return trial.verdict

    def _prepared(self, job: Job[Verdict]) -> Job[Verdict]:
        return replace(job, needs=self._file, steering=Steering(caches=self._caches))


def _is_same(first: Place, second: Place) -> bool:
    """Returns whether two places are one line of one module. A backward pass does not always know its module."""
    return first[:2] == second[:2] and (first.module == second.module or not (first.module and second.module))
