"""Judging ranks: against a reference that is laid out in another way, and against each other.

Their calls and backward passes have no counterparts. But where a step has the same samples, however they are dealt out,
its whole gradients and weights must agree. Ranks tell each other what they had through files, not by a collective.
"""

import math
import time
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch

from kbisect.errors import name_some
from kbisect.model.ranks import RankWeights, Replica
from kbisect.model.trial import UNMET, Effect, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.conditions import (
    NORM,
    OTHER_WEIGHTS,
    SPREAD,
    Excuse,
    Samples,
    are_same_samples,
    are_same_weights,
    count_and_sums,
)
from kbisect.oracle.heads import Judge, TapeHead, is_same_batch
from kbisect.oracle.leaves import GRADIENT, LOSS, UPDATED, Leaves, Observed, flat, map_tensors
from kbisect.oracle.reference import Reference
from kbisect.oracle.shards import Shard, joined
from kbisect.oracle.splits import norm_of
from kbisect.oracle.tape import BACKWARD, BEFORE_UPDATE, CALL, UPDATE, EventKind, Tape, TapeEvent
from kbisect.oracle.tolerance import Calibrated, Criteria, Reach, Rule, Tolerance
from kbisect.oracle.weights import Print

Sums = tuple[int, float, float]
_OTHER_SAMPLES = Excuse(Effect.DATA, "its ranks together have other samples in a step")
_OTHER_DRAWS = Excuse(Effect.SETTINGS, "its ranks draw other random numbers, as for dropout")
_SKETCH = 7  # sums. A prime, so that their columns line up with those of few weights


@dataclass
class Layout:
    """This process among the ranks of a trial, and the ranks of the reference."""

    rank: int
    size: int
    folder: Path  # which all the trial's ranks can reach
    tapes: list[Tape]  # by the reference's rank
    draws: bool  # the model draws random numbers

    def exchange(self, name: str, own: Any) -> list[Any] | None:
        """Returns what each rank gives under this name, or None if some rank does not give it in time."""
        if self.size == 1:
            return [own]
        paths = [self.folder / f"{name}-{rank}" for rank in range(self.size)]
        torch.save(own, draft := paths[self.rank].with_suffix(".draft"))
        draft.replace(paths[self.rank])
        give_up = time.monotonic() + limits.PEER_SECONDS
        while not all(each.exists() for each in paths):
            if time.monotonic() > give_up:
                return None
            time.sleep(0.002)
        return [torch.load(each, weights_only=False) for each in paths]  # this very trial has written them


@dataclass
class _Share:
    """What one rank tells the others of a step."""

    samples: list[Samples]
    weights: list[tuple[str, Shard, Sums]]  # in the first step
    terms: Leaves  # its gradients that are yet to be added to the others'


class _ShardReference(Reference):
    """This rank's shards of the reference's tensors, with the limits that hold for the tensors they were cut from."""

    def __init__(self, observed: Observed, sources: list[Reference]) -> None:
        super().__init__(observed)
        self._sources = sources

    def rule(self, name: str, leaf: Any, criteria: Criteria) -> Rule | None:
        holders = (each for each in self._sources if name in each.observed.leaves)
        rules = [each.rule(name, each.observed.leaves[name], criteria) for each in holders]
        tolerances = [each.tolerance for each in rules if isinstance(each, Calibrated)]
        return Calibrated(Tolerance(*map(max, zip(*tolerances, strict=True)))) if tolerances else rules[0]


class LayoutJudge(Judge):
    """A judge of one rank's shards at each update, whatever number of ranks the reference has."""

    layout: Layout

    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape, criteria)
        self._updates = 0
        self._samples: list[Samples] = []  # of this step so far
        self._wrong_call: tuple[TapeEvent, Reference, Observed] | None = None  # the first of this step
        self._prints: dict[str, Print] = {}
        self._norm = 0.0  # of the gradients, after the latest backward pass
        self._shards: dict[str, Shard] = {}  # of the weights that this rank updates
        self._found_starts: dict[str, Shard] = {}  # of those that the script has cut up by itself
        self._is_same_layout = False
        self._has_other_draws = False  # in this step
        self._are_outputs_whole = False  # a call in training has given just what the reference's gave
        self._wrong_evaluation: tuple[TapeEvent, Reference, Observed] | None = None

    @property
    def makes_choices(self) -> bool:
        return False

    def locate(self, site: int, batch: dict[str, str]) -> int:
        return site

    def ahead(self, kind: EventKind, site: int) -> Reference | None:
        return None

    def is_at(self, kind: EventKind) -> bool:
        return False

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        if not self.is_on_the_tape:
            return None
        if kind == CALL:
            self._meet_call(observed)
        elif kind == BACKWARD:
            self._prints, self._norm = self._prints | observed.prints, norm_of(observed.gradients)
        elif self._shards:
            return self._meet_update(observed)
        return None

    def usual_names(self, weights: Leaves) -> dict[str, str]:
        if not (sources := self._before_update(0)):
            return {}
        usual = sources[self.layout.rank % len(sources)].observed
        optimised = {name: sums for name, sums in usual.weights.items() if GRADIENT + name in usual.gradients}
        return renamings({name: count_and_sums(each) for name, each in weights.items()}, optimised)

    def before_update(self, observed: Observed) -> Reference | None:
        if not (self.is_on_the_tape and self._events(self.tape, UPDATE)):
            return None
        if (sources := self._before_update(self._updates)) is None:  # there was no room for the later steps
            self._found |= {each.number for each in self.tape.events}
            self.is_on_the_tape = False
            return None
        names = [name.removeprefix(GRADIENT) for name in observed.gradients]
        if not self._updates:
            self._find_starts(observed, sources)
        self._shards = {name: self._found_starts.get(name, observed.shards[name]) for name in names}
        if (shares := self._exchange(observed)) is None or not self._is_same_step(shares, sources):
            return None
        for each, tape in zip(sources, self.layout.tapes, strict=True):
            each.calibration = tape.reference(self._events(tape, BACKWARD)[-1]).calibration
        gradients = {}
        for name, shard in reversed(self._shards.items()):  # in the order of a backward pass
            own = observed.gradients[GRADIENT + name]
            terms = {rank: shares[rank].terms[name].to(own) for rank in shard.terms}
            gradients[GRADIENT + name] = shard.reduced(terms | {self.layout.rank: own}, self.layout.rank)
        reference = self._cut(sources, sources, GRADIENT, gradients)
        self._judge_gradients(reference, replace(observed, results={}, gradients=gradients, draws=""))
        given = {
            name: each / (1 if shard.is_mean or not shard.terms else len(shard.terms))
            for name, each in reference.observed.gradients.items()
            if (shard := self._shards[name.removeprefix(GRADIENT)])
        }
        return Reference(Observed({}, given)) if self.is_on_the_tape and self.is_led else None

    def _gap(self) -> Verdict | None:
        updates = [each for each in self.tape.events if each.kind == UPDATE]
        self._found |= {each.number for each in self.tape.events[updates[-1].number + 1 :]}
        self._unshared = None
        return super()._gap()

    def _events(self, tape: Tape, kind: EventKind | None = None) -> list[TapeEvent]:
        """Returns the events of this step on one of the reference's tapes."""
        updates = (each.number for each in tape.events if each.kind == UPDATE)
        ends = [-1, *updates, len(tape.events)][self._updates :][:2]
        events = tape.events[ends[0] + 1 : ends[1] + 1] if len(ends) == 2 else []
        return [each for each in events if kind in (None, each.kind)]

    def _before_update(self, step: int) -> list[Reference] | None:
        events = [tape.named.get(BEFORE_UPDATE.format(step)) for tape in self.layout.tapes]
        found = [tape.reference(each) for tape, each in zip(self.layout.tapes, events, strict=True) if each]
        return found if len(found) == len(events) else None

    def _meet_call(self, observed: Observed) -> None:
        calls = self._events(self.tape, CALL)
        if self.conditions and calls:
            expected = self.tape.reference(calls[0]).observed
            whole = {
                name: each for name, each in observed.weights.items() if expected.weights.get(name, (0,))[0] == each[0]
            }
            alike = replace(expected, weights={name: expected.weights[name] for name in whole})
            self.conditions.note(CALL, alike, replace(observed, weights=whole), is_split=True)
        self._samples += [observed.samples] if observed.samples else []
        unmet = (each for each in calls if each.number not in self._found and each.is_whole)
        if (event := next((each for each in unmet if is_same_batch(each.batch, observed.batch)), None)) is None:
            self._has_other_draws = True
            return
        self._found.add(event.number)
        reference = self.tape.reference(event)
        self._has_other_draws |= observed.draws != reference.observed.draws
        own = replace(observed, draws=reference.observed.draws, placements={}, weights={})
        if not self._fails(event, reference, own):
            self._are_outputs_whole |= bool(observed.samples and reference.essentials_of(own)[1].outputs)
            self.verdict_on(event, reference, own)  # which counts it as compared
            return
        wrong = event, reference, replace(own, results=map_tensors(torch.clone, own.results))
        if observed.samples:
            self._wrong_call = self._wrong_call or wrong
        elif not self.layout.draws or observed.draws == reference.observed.draws:
            self._wrong_evaluation = self._wrong_evaluation or wrong
            self._judge_evaluation()

    def _judge_evaluation(self) -> None:
        """Judges a call outside training that has differed, once it is known that such a call should agree."""
        if self._wrong_evaluation and (self._updates or self._shards) and self._are_outputs_whole:
            wrong, self._wrong_evaluation = self._wrong_evaluation, None
            self.use(*wrong)

    def _fails(self, event: TapeEvent, reference: Reference, observed: Observed) -> bool:
        shared, own = reference.essentials_of(observed)
        return shared.judge(own, replace(self.criteria_for(event), explains=False)).status.failed

    def _find_starts(self, observed: Observed, sources: list[Reference]) -> None:
        """Finds where each weight lies that the script has cut up by itself, by its first values."""
        usual = sources[self.layout.rank % len(sources)].observed.shards
        self._is_same_layout = len(sources) == self.layout.size and _places(usual) == _places(observed.shards)
        prints: dict[str, Print] = {}
        for event in self._events(self.layout.tapes[0], BACKWARD):
            prints |= self.layout.tapes[0].reference(event).observed.prints
        for name in observed.shards.keys() & prints.keys() & self._prints.keys() if len(sources) == 1 else ():
            if not observed.shards[name].starts and (
                found := _slice(self._prints[name], prints[name], self.layout.rank)
            ):
                self._found_starts[name] = found

    def _exchange(self, observed: Observed) -> list[_Share] | None:
        weights = {} if self._updates else {name: observed.results[name] for name in self._shards}
        own = _Share(
            self._samples,
            [(name, self._shards[name], count_and_sums(each)) for name, each in weights.items()],
            {name: observed.gradients[GRADIENT + name].cpu() for name, each in self._shards.items() if each.terms},
        )
        if (shares := self.layout.exchange(f"step-{self._updates}", own)) is None:
            detail = "some rank did not reach the update, or is on another machine, so its samples are not known"
            self.part(Verdict(Status.INVALID, detail, UNMET))
        return shares

    def _is_same_step(self, shares: list[_Share], sources: list[Reference]) -> bool:
        """Tells whether the ranks together have the reference's weights and samples. If not, the trial is invalid."""
        assert self.conditions is not None
        expected = _totals(
            [
                (name, each.observed.shards[name], sums)
                for each in sources
                for name, sums in each.observed.weights.items()
                if GRADIENT + name in each.observed.gradients
            ]
        )
        own = _totals([each for share in shares for each in share.weights])
        if lacking := [name for name in expected if own.get(name, (None,))[:2] != expected[name][:2]]:
            detail = f"no optimizer has weights that make up the reference's {name_some(lacking)}, by name or value"
            self.part(self._excuse_for(CALL) or Verdict(Status.INVALID, detail, "invalid: other weights"))
            return False
        if not all(are_same_weights(own[name][1:], each[1:]) for name, each in expected.items()):
            self.conditions.give(OTHER_WEIGHTS)
        calls = [
            [tape.reference(each).observed.samples for each in self._events(tape, CALL)] for tape in self.layout.tapes
        ]
        if not _are_same_dealt_out([list(filter(None, each)) for each in calls], [each.samples for each in shares]):
            self.conditions.give(_OTHER_SAMPLES)
        if excuse := self._excuse_for(CALL):
            self.part(excuse)
        return not excuse

    def _cut(self, sources: list[Reference], placed: list[Reference], prefix: str, own: Leaves) -> Reference:
        """Returns the reference's side of this rank's tensors. `placed` say where the reference's own parts lie."""
        expected, reach = {}, {}
        first = self.layout.rank % len(sources)
        for name, part in own.items():
            weight, ranks = name.removeprefix(prefix), [first, *range(len(sources))]
            holders = {rank: sources[rank] for rank in ranks if GRADIENT + weight in placed[rank].observed.gradients}
            parts = {rank: each.observed.leaves[name] for rank, each in holders.items() if name in each.observed.leaves}
            if not parts or weight not in self._shards:
                continue
            shards = {rank: placed[rank].observed.shards[weight] for rank in parts}
            whole = {rank: replace(each, terms=()) for rank, each in shards.items()}
            cut = self._shards[weight].within
            expected[name] = cut(joined(parts, shards if prefix == GRADIENT else whole), part).clone()
            if reaches := {rank: r for rank, each in holders.items() if (r := each.calibration.reach.get(name))}:
                masks = {rank: torch.zeros_like(each, dtype=torch.bool) for rank, each in parts.items()}
                masks |= {rank: each.unsure for rank, each in reaches.items() if each.unsure.shape == masks[rank].shape}
                rms, peak = max(each.rms for each in reaches.values()), max(each.peak for each in reaches.values())
                reach[name] = Reach(cut(joined(masks, whole), part), rms, peak)
        observed = Observed({}, expected) if prefix == GRADIENT else Observed(expected)
        reference = _ShardReference(observed, sources)
        reference.calibration.reach = reach
        return reference

    def _judge_gradients(self, reference: Reference, observed: Observed) -> None:
        assert self.conditions is not None
        event = self._events(self.tape, BACKWARD)[-1]
        usual = norm_of(self.tape.reference(event).observed.gradients) if self._is_same_layout and event.is_whole else 0
        # Gradients that were right after the backward pass may since have been clipped by another setting.
        if math.isclose(self._norm, usual, rel_tol=limits.DRIFT) and usual and (norm := norm_of(observed.gradients)):
            scale = norm_of(reference.observed.gradients) / norm
            observed = replace(observed, gradients={name: each * scale for name, each in observed.gradients.items()})
        if self._fails(event, reference, observed):
            if self.layout.draws and self._has_other_draws:
                self.conditions.give(_OTHER_DRAWS)
            # A rank's output may rightly be only its own term of a sum, so a call is wrong only if the gradients are.
            if self._wrong_call:
                self.use(*self._wrong_call)
        self.use(event, reference, replace(observed, placements={}))

    def _meet_update(self, observed: Observed) -> Reference | None:
        updates = [self._events(tape, UPDATE)[0] for tape in self.layout.tapes]
        own = {
            UPDATED + name: observed.results[UPDATED + name]
            for name in self._shards
            if UPDATED + name in observed.results
        }
        sources = [tape.weights_at(each) for tape, each in zip(self.layout.tapes, updates, strict=True)]
        reference = self._cut(sources, self._before_update(self._updates) or [], UPDATED, own)
        event = self._events(self.tape, UPDATE)[0]
        ignored = (SPREAD,) if self._is_same_layout else (SPREAD, NORM)
        settings = {name: each for name, each in observed.settings.items() if not name.endswith(ignored)}
        reference.observed.settings = self.tape.reference(event).observed.settings
        if all(each.is_whole for each in updates):
            self.use(event, reference, replace(observed, results=own, settings=settings, draws="", placements={}))
        self._found |= {each.number for each in self._events(self.tape)}
        self._has_other_draws = False
        self._judge_evaluation()
        self._updates, self._samples, self._wrong_call, self._shards = self._updates + 1, [], None, {}
        return reference if self.is_on_the_tape else None


def renamings(own: dict[str, Sums], usual: dict[str, Sums]) -> dict[str, str]:
    """Returns the usual name of each weight that has another one, as inside a wrapper that only one side calls.

    Its values tell which it is. Among weights that begin equal, such as norms, the ends of their names do.
    """
    kept = {name for name in own.keys() & usual.keys() if are_same_weights(own[name], usual[name])}
    free, names = usual.keys() - kept, {}
    for name in own.keys() - kept:
        alike = (other for other in free if are_same_weights(own[name], usual[other]))
        shared = {other: len(commonprefix([_from_the_end(name), _from_the_end(other)])) for other in alike}  # noqa: RUF071
        longest = max(shared.values(), default=0)
        if len(best := [other for other in shared if shared[other] == longest]) == 1:
            names[name] = best[0]
    return names if len({names.get(name, name) for name in own}) == len(own) else {}


def _from_the_end(name: str) -> list[str]:
    return name.rpartition(": ")[2].split(".")[::-1]


def _places(shards: dict[str, Shard]) -> dict[str, object]:
    return {name: (each.shape, each.starts) for name, each in shards.items()}


def _slice(own: Print, whole: Print, rank: int) -> Shard | None:
    """Returns where a weight lies in a larger one, of whose rows or columns it is an even share."""
    dims = [dim for dim, sizes in enumerate(zip(own[0], whole[0], strict=False)) if sizes[0] != sizes[1]]
    if len(own[0]) != len(whole[0]) or len(own[0]) > 2 or len(dims) != 1 or whole[0][dims[0]] % own[0][dims[0]]:
        return None
    dim, size = dims[0], own[0][dims[0]]
    parts = whole[0][dim] // size
    # Equal values, as a bias begins with, fit anywhere. The rank's own share is tried first.
    for start in ((rank + each) % parts * size for each in range(parts)):
        if (whole[2] if dim else whole[1])[start : start + size].equal(own[2] if dim else own[1]):
            return Shard(whole[0], (0, start) if dim else (start,))
    return None


def _totals(parts: list[tuple[str, Shard, Sums]]) -> dict[str, tuple[tuple[int, ...], int, float, float]]:
    """Returns each weight's shape and sums, with each of its parts counted once however many ranks hold it."""
    totals: dict[str, tuple[tuple[int, ...], int, float, float]] = {}
    for name, shard, sums in {(each[0], each[1].starts): each for each in parts}.values():
        _, count, first, second = totals.get(name, ((), 0, 0.0, 0.0))
        totals[name] = shard.shape, count + sums[0], first + sums[1], second + sums[2]
    return totals


def _are_same_dealt_out(first: list[list[Samples]], second: list[list[Samples]]) -> bool:
    """Tells whether two sets of ranks have had the same samples. Ranks with the same calls may be working together."""

    def readings(ranks: list[list[Samples]]) -> list[list[Samples]]:
        distinct = list({repr(each): each for each in ranks}.values())
        return [[call for calls in each for call in calls] for each in (distinct, ranks)]

    return any(are_same_samples(one, other) for one in readings(first) for other in readings(second))


class ReplicaWatch(TapeHead):
    """A head that keeps a few sums of each weight from step to step, to be held against the other ranks'."""

    def __init__(self) -> None:
        super().__init__(Tape())
        self._replicas: dict[str, Replica] = {}
        self._loss: float | None = None

    def report(self, collectives: set[str]) -> RankWeights:
        return RankWeights(list(self._replicas.values()), self._loss or 0.0, sorted(collectives))

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        if self._loss is None and LOSS in observed.results:
            self._loss = float(observed.results[LOSS])
        return None

    def before_update(self, observed: Observed) -> Reference | None:
        for name, weight in observed.results.items():
            values, shard = flat(weight), observed.shards.get(name)
            if shard is None or (len(shard.replicas) < 2 and shard.starts):
                continue
            replica = Replica(name, list(shard.replicas), bool((values == values[0]).all()), shard.is_inferred)
            sketch = torch.stack([values[start::_SKETCH].sum(dtype=torch.float64) for start in range(_SKETCH)])
            self._replicas.setdefault(name, replica).sketches.append(sketch.nan_to_num(0, 0, 0).tolist())
        return None
