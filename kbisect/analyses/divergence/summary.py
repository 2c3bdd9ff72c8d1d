"""From the traces of a diff's runs to its answer."""

from dataclasses import dataclass

from kbisect.analyses.divergence.jobs import Tracing
from kbisect.model.divergence import Divergence, FirstDivergence, ModuleRow, RanRow, Trace, order_of, row_key
from kbisect.model.trial import Status, Trial

_RAISES = (Status.EXCEPTION, Status.COMPILE_ERROR, Status.OUT_OF_MEMORY)
_WRONG = (Status.WRONG_RESULT, Status.WRONG_GRADIENT)


@dataclass
class Look:
    """The runs that compare the modules in the same few steps."""

    order: Tracing
    free: Trial
    is_known_to_fail: bool
    is_compiled: bool
    own: Trial | None = None
    compiled: Trial | None = None

    @property
    def whole(self) -> Trial:
        """The run that is most like the user's."""
        return self.compiled or self.free

    @property
    def has_errors(self) -> bool:
        return any(row["total"] or row["inherited"] for trace in self.free.verdict.traces for row in trace.modules)

    @property
    def elsewhere(self) -> tuple[str, int] | None:
        """The suite and the step in which it goes wrong, if it does so only outside those that were looked at."""
        verdict = self.free.verdict
        if any(trace.first for trace in verdict.traces):
            return None
        if (suite := verdict.mismatch.get("suite", self.order.suite)) != self.order.suite:
            return suite, 1
        last = _earliest(_endings(self.free))
        return (suite, last["step"]) if last and last["step"] not in self.order.steps else None

    @property
    def first(self) -> FirstDivergence | None:
        """In one step and pass, the more exact evidence goes first."""
        own, free = (trial.verdict.traces if trial else [] for trial in (self.own, self.free))
        is_measured = self.own is not None and self.own.verdict.status in (Status.PASS, *_WRONG)
        found = [trace.first for trace in own]
        if self.is_known_to_fail or self.free.verdict.status.failed:
            endings = _endings(self.free)
            if not any(found):
                found += [trace.doubted for trace in own]
            # Small errors may only add up, and then none is a module's own.
            if not (any(found) and is_measured) or _is_before(_earliest(endings), _earliest(found)):
                found += [*(trace.first for trace in free), *(trace.doubted for trace in free)]
            found += endings
        first = _earliest(found) or _earliest(_endings(self.compiled) if self.compiled else [])
        return first and self._at_the_sites_output(first)

    @property
    def not_finite_at(self) -> int | None:
        return min(
            (each.not_finite_at for each in self.free.verdict.traces if each.not_finite_at is not None), default=None
        )

    def _at_the_sites_output(self, first: FirstDivergence) -> FirstDivergence:
        """What a site hands to one of its parts is the first sign. Its own result is what the answer names."""
        for other in (trace.first for trace in self.free.verdict.traces):
            is_same_site = other and (order_of(other), other["site"]) == (order_of(first), first["site"])
            if other and is_same_site and other["tensor"] != first["tensor"]:
                detail = f"{other['detail']}\nIt first shows in {first['detail']}"
                return other | {"detail": detail, "kept": first["kept"] + other["kept"]}
        return first


def agreeing_in(free: Trial) -> list[str]:
    rows = [(_key(row), row["total"]) for trace in free.verdict.traces for row in trace.modules]
    wrong = {key for key, total in rows if total is None or total > 1}
    return sorted({key for key, _ in rows} - wrong)


def conclude(
    changes: list[str],
    looks: list[Look],
    best: Look | None,
    finite: Trial | None,
    control: Trial | None,
    is_complete: bool,
) -> tuple[FirstDivergence | None, Divergence]:
    trials = [each for look in looks for each in (look.free, look.own, look.compiled)] + [finite, control]
    divergence = Divergence(
        changes=changes,
        complete=is_complete,
        compared=False,
        suite="given",
        module_steps=[],
        modules=[],
        steps=[],
        texts=None,
        not_finite=None,
        ran=[],
        remarks=[],
        trials=sorted(trial.number for trial in trials if trial),
    )
    if best is None:
        return None, divergence
    first, obstacle = best.first, _obstacle(best, control)
    # Of several ranks, the one that goes wrong first.
    rank = _rank_of(first, best)
    free, own, whole = (_trace(trial, rank) for trial in (best.free, best.own, best.whole))
    traced = [trace.not_finite for trace in finite.verdict.traces if trace.not_finite] if finite else []
    divergence.update(
        {
            "compared": not obstacle,
            "suite": best.order.suite,
            "module_steps": sorted({row["step"] for row in free.modules}),
            "modules": _joined(free.modules, own.modules if best.has_errors else None),
            "steps": whole.steps,
            "texts": whole.texts,
            "not_finite": min(traced, key=lambda each: each["step"], default=None),
            "ran": free.ran + [RanRow(change=each, calls=0, by_inputs=[]) for each in best.free.verdict.idle],
            "remarks": [obstacle] if obstacle else [*_remarks(best, first, own), *free.remarks],
        }
    )
    return first if is_complete and not obstacle else None, divergence


def _obstacle(look: Look, control: Trial | None) -> str:
    verdict = look.whole.verdict
    if control and (control.verdict.status != Status.PASS or any(each.first for each in control.verdict.traces)):
        why = control.verdict.detail or "its modules give other results"
        return f"With no change on it differs from the reference too, so nothing can be blamed: {why}"
    if verdict.status == Status.INVALID and not look.first:
        return f"It could not be compared with the reference: {verdict.detail}"
    if verdict.status.failed and not look.first:
        what = "It" if verdict.traces else "It, or the reference,"
        return f"{what} ends before any tensor is seen to differ ({verdict.status.words}): {verdict.detail}"
    if not any(each.is_followed for each in verdict.traces):
        return "Nothing could be compared: it called no module and no compiled function."
    return ""


def _remarks(look: Look, first: FirstDivergence | None, own: Trace) -> list[str]:
    remarks = []
    if look.compiled:
        remarks.append(
            "Hooks would alter a compiled graph, so the modules were compared in an eager run, where they agree. "
            "Of the compiled run, only its outputs, gradients and weights were seen."
            + " --locate looks inside the compiler."
            * bool(first)
        )
        remarks += [f"Some of it ran eagerly: {why}" for why in look.compiled.verdict.compile.get("fallbacks", [])]
    elif look.free.verdict.compile.get("graphs"):
        remarks.append("Hooks would alter a compiled graph, so the modules inside those were not seen.")
    elif look.is_compiled:
        remarks.append("This is from an eager run, since hooks would alter a compiled graph. Those were not seen.")
    if look.own and look.own.verdict.status not in (Status.PASS, *_WRONG, look.free.verdict.status):
        remarks.append(
            f"Some own errors are not known. Given the reference's tensors, it fails: {look.own.verdict.detail}"
        )
    if first and look.own and not (own.first or own.doubted) and first["tensor"] != "exception":
        remarks.append("No module is wrong by itself: small errors add up, and pass the limit here.")
    if (doubted := own.doubted) and not (first and first["site"] == doubted["site"]):
        remarks.append(
            f"Not blamed: {doubted['tensor']} differs in {doubted['site']}, at step {doubted['step']}, but as a "
            "near-tie or another layout would make it."
        )
    return remarks


def _endings(trial: Trial) -> list[FirstDivergence | None]:
    """Where the run as a whole failed."""
    verdict = trial.verdict
    raised = [each.raised | {"detail": verdict.detail} for each in verdict.traces if each.raised]
    return [*(trace.parted for trace in verdict.traces), *(raised if verdict.status in _RAISES else [])]


def _earliest(found: list[FirstDivergence | None]) -> FirstDivergence | None:
    return min(filter(None, found), key=order_of, default=None)


def _is_before(one: FirstDivergence | None, other: FirstDivergence | None) -> bool:
    return bool(one and other and order_of(one) < order_of(other))


def _rank_of(first: FirstDivergence | None, look: Look) -> int:
    traces = (look.own or look.whole).verdict.traces
    sites = [found and (order_of(found), found["site"]) for found in (each.first or each.parted for each in traces)]
    wanted = first and (order_of(first), first["site"])
    return sites.index(wanted) if wanted in sites else 0


def _trace(trial: Trial | None, rank: int) -> Trace:
    return trial.verdict.traces[rank] if trial and trial.verdict.traces[rank:] else Trace()


def _key(row: ModuleRow) -> str:
    return row_key(row["step"], row["pass"], row["site"], row["call"])


def _joined(free: list[ModuleRow], own: list[ModuleRow] | None) -> list[ModuleRow]:
    """With no `own`, nothing differs at all."""
    errors = {_key(row): row["own"] for row in own or []}
    return [row | {"own": 0.0 if own is None else errors.get(_key(row))} for row in free]
