"""Giving each swap of a running script a switch: its replacement where it is on, and else the original."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from kbisect.changes.applying import Function, Interposer
from kbisect.changes.swap_watch import SwapWatch
from kbisect.changes.swaps import Swap
from kbisect.changes.watching import mark_ran, never_ran, start_watching, watched
from kbisect.changes.wrappers import home_of, name_of


class Switchboard:
    def __init__(self, watch: SwapWatch, is_on: Callable[[str], bool] | None) -> None:
        """`is_on` is asked about each swap's id. With None, the script runs as it stands."""
        self.watch, self._is_on = watch, is_on
        # A swap in a module goes when the module does, which a script may drop to make room.
        self.swaps = weakref.WeakValueDictionary[str, Swap]()
        self._seen: dict[str, None] = {}  # the ids, in order
        self.on_found: Callable[[Swap], object] = lambda _: None
        self.interpose: Interposer | None = None
        self._registered: list[Swap] = []
        start_watching()
        self._watch_registrations()

    def update(self) -> None:
        for swap in self.watch.scan():
            if swap.is_site and swap.id in self._seen:  # two models can have a site of one name
                swap.what += f"#{sum(each.startswith(swap.id) for each in self._seen) + 1}"
            self._add(swap)
            swap.put(self._switch(swap))

    @property
    def ran(self) -> list[str]:
        idle = never_ran(set(self._seen))
        return [each for each in self._seen if each not in idle]

    @contextmanager
    def lifted(self, forwards_too: bool = True) -> Iterator[None]:
        """For a moment, no function is swapped: the oracle must not judge with the very functions that are on trial."""
        with ExitStack() as redo:
            for swap in list(self.swaps.values()):
                if swap.original and swap.switch and (forwards_too or not swap.is_site):
                    redo.callback(swap.put, swap.switch)
                    swap.put(swap.original)
            yield

    def _add(self, swap: Swap) -> None:
        self.swaps[swap.id], self._seen[swap.id] = swap, None
        self.on_found(swap)

    def _switch(self, swap: Swap) -> Function:
        if swap.original and self._is_on and not self._is_on(swap.id):
            return swap.original
        function = (watched if self._is_on else _watched_on_tensors)(swap.id, swap.replacement)
        if self.interpose and swap.original and swap.is_single_call:
            function = self.interpose(swap.id, swap.original, swap.replacement)
        # Libraries read a forward's signature, and pickle finds a method by its name.
        functools.update_wrapper(function, swap.replacement, updated=())
        function.__name__ = "forward" if swap.is_site else function.__name__
        swap.switch = function
        return function

    def _watch_registrations(self) -> None:
        """A kernel that is registered over one of torch's own is off if it is never registered."""
        register = torch.library.Library.impl

        def impl(library: Any, op: Any, function: Function, *args: Any, **kwargs: Any) -> Any:
            if library.ns != "aten" or home_of(function)[0] == "torch":
                return register(library, op, function, *args, **kwargs)
            name = (op if isinstance(op, str) else op.name()).removeprefix("aten::")
            swap = Swap(name_of(function), f"torch.ops.aten.{name}", None, function, lambda _: None, name)
            swap.is_single_call = False
            self._registered.append(swap)
            self._add(swap)
            if not self._is_on or self._is_on(swap.id):
                return register(library, op, watched(swap.id, function), *args, **kwargs)
            return None

        torch.library.Library.impl = impl  # type: ignore[method-assign,assignment]


def _watched_on_tensors(change_id: str, function: Function) -> Callable[..., Any]:
    """What never meets a tensor or a module is no kernel."""

    def marking(*args: Any, **kwargs: Any) -> Any:
        given = [
            item for each in (*args, *kwargs.values()) for item in (each[:1] if type(each) in (list, tuple) else [each])
        ]
        if any(isinstance(each, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)) for each in given):
            mark_ran(change_id)
        return function(*args, **kwargs)

    return marking
