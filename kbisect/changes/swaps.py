"""Swaps, whether a hunt file declares them or a script makes them, and the switchboard that turns each on or off."""

import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from kbisect.instrument.internals import constant_to_dynamo

Function = Callable[..., Any]
Interposer = Callable[[str, Function, Function], Function]  # from a change, the original and its replacement

_ran: set[str] = set()
on_first_run: list[Callable[[str], object]] = []  # each is told a change's id before it first runs
_pid, _ran_in_forks = 0, -1  # the trial's own, and a file in which the processes that it forks leave the ids


@dataclass(eq=False)
class Swap:
    """Code that has been put in the place of other code."""

    kernel: str
    what: str  # the place; empty for a change that has a name of its own
    original: Any  # a module's takes the module first
    replacement: Any
    put: Callable[[Any], None]
    key: str = ""  # the name that was assigned to
    watched: list[str] = field(default_factory=list)  # the libraries' modules that show it
    why_stuck: str = ""  # why it cannot be turned off, if it cannot
    is_site: bool = False  # a module's forward
    is_single_call: bool = True  # the original can be run beside it, on a copy of its arguments
    is_function: bool = True  # and not a class or a setting, round which nothing can stand
    is_reference: bool = False  # nobody patched it in: its original is a reference, or a library's plain path
    is_stock: bool = False  # a library's fast path that is plain torch
    unquantised: Any = None  # of a quantised layer: the module that it was made from
    switch: Any = None  # what stands in its place while it is on

    @property
    def id(self) -> str:
        return f"{self.kernel}@{self.what}" if self.what else self.kernel


class Switchboard:
    """Gives each swap a switch: its replacement where it is on, and else the original."""

    def __init__(self, is_on: Callable[[str], bool] | None = lambda _: True) -> None:
        self._is_on = is_on  # is asked about each swap's id. With None, a script runs as it stands
        # A swap in a module goes when the module does, which a script may drop to make room.
        self.swaps = weakref.WeakValueDictionary[str, Swap]()
        self._on = weakref.WeakKeyDictionary[Swap, None]()
        self.seen: dict[str, None] = {}  # the ids, in order
        self.on_found: Callable[[Swap], object] = lambda _: None
        self.interposer: Interposer | None = None  # makes what stands at each swap, in the place of the replacement

    def add(self, swap: Swap) -> Any:
        """Takes a swap in, and returns what is to stand in its place."""
        start_watching()
        self.swaps[swap.id], self.seen[swap.id] = swap, None
        self.on_found(swap)
        if self._is_on and not (swap.why_stuck or self._is_on(swap.id)):
            return swap.original
        swap.switch = self._switch(swap) if swap.is_function else swap.replacement
        if not swap.why_stuck:
            self._on[swap] = None
        return swap.switch

    @property
    def ran(self) -> list[str]:
        idle = never_ran(set(self.seen))
        return [each for each in self.seen if each not in idle]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts a hunt file's swaps of shared names in place, which they are only while the user's code runs."""
        with ExitStack() as undo:
            for swap in [each for each in self._on if not each.is_site]:
                undo.callback(swap.put, swap.original)
                swap.put(swap.switch)
            yield

    @contextmanager
    def lifted(self, forwards_too: bool = True) -> Iterator[None]:
        """Puts the originals back for a moment. The oracle must not judge with the very functions that are on trial."""
        with ExitStack() as redo:
            for swap in [each for each in self._on if forwards_too or not each.is_site][::-1]:
                redo.callback(swap.put, swap.switch)
                swap.put(swap.original)
            yield

    def _switch(self, swap: Swap) -> Function:
        function = (watched if self._is_on else _watched_on_tensors)(swap.id, swap.replacement)
        if self.interposer and swap.is_single_call and callable(swap.original) and not swap.why_stuck:
            function = self.interposer(swap.id, swap.original, swap.replacement)
        # Libraries read a forward's signature, and pickle finds a method by its name.
        functools.update_wrapper(function, swap.replacement, updated=())
        function.__name__ = "forward" if swap.is_site else function.__name__
        return function


def start_watching() -> None:
    global _pid, _ran_in_forks
    if _pid != os.getpid():
        with tempfile.TemporaryFile("ab+") as file:
            _pid, _ran_in_forks = os.getpid(), os.dup(file.fileno())


@constant_to_dynamo  # so the graph is the user's own
def mark_ran(change_id: str) -> bool:
    if change_id not in _ran:
        _ran.add(change_id)
        for tell in on_first_run:
            tell(change_id)
        if os.getpid() != _pid:
            with suppress(OSError):
                os.write(_ran_in_forks, f"{change_id!r}\n".encode())
    return True


def watched(change_id: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def marking(*args: Any, **kwargs: Any) -> Any:
        mark_ran(change_id)
        return function(*args, **kwargs)

    return marking


def never_ran(change_ids: set[str]) -> set[str]:
    unseen, in_forks = change_ids - _ran, []
    with suppress(OSError):  # the workload may have closed it
        in_forks = os.pread(_ran_in_forks, 1 << 24, 0).splitlines() if unseen else []
    return {each for each in unseen if repr(each).encode() not in in_forks}


def _watched_on_tensors(change_id: str, function: Function) -> Callable[..., Any]:
    """Returns `function`, marked as run only once it meets a tensor or a module. What never does is no kernel."""

    def marking(*args: Any, **kwargs: Any) -> Any:
        given = [
            item for each in (*args, *kwargs.values()) for item in (each[:1] if type(each) in (list, tuple) else [each])
        ]
        if any(isinstance(each, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)) for each in given):
            mark_ran(change_id)
        return function(*args, **kwargs)

    return marking
