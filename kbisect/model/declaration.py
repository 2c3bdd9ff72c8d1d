"""A hunt: a workload, its changes and the rule that judges it."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from kbisect.errors import UsageError
from kbisect.model.changes import Change, Replace


@dataclass(frozen=True)
class Hunt:
    """A workload, the changes made to it, and how it is judged. See docs/hunts.md for each keyword."""

    model: Callable[..., Any] | None = None
    inputs: Callable[..., Any] | None = None
    changes: Sequence[Change] = ()
    _: KW_ONLY
    compile: bool | dict[str, Any] = False
    train: bool | None = None  # by default, whether there is an optimizer
    backward: bool = False
    loss: Callable[[Any], Any] | None = None
    outputs: Callable[[Any], Any] | None = None
    setup: Callable[[], Any] | None = None
    test: Callable[..., Any] | None = None
    device: Any = None
    dtype: Any = None
    autocast: Any = None
    seed: int = 0
    timeout: float | None = None
    atol: float | None = None
    rtol: float | None = None
    slower_than: float | None = None
    watch: Sequence[str | os.PathLike[str]] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    optimizer: Callable[[Any], Any] | None = None
    steps: int | None = None
    generate: Mapping[str, Any] | None = None
    later_inputs: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        if isinstance(self.watch, str | os.PathLike):
            object.__setattr__(self, "watch", [self.watch])
        if self.train is None:
            object.__setattr__(self, "train", self.optimizer is not None)
        self._check_steps()
        self._check_later_inputs()
        self._check_changes()
        self._check_functions()
        self._check_numbers()
        self._check_sizes()
        if not isinstance(self.compile, bool | dict):
            raise UsageError(f"compile= takes True or a dict of torch.compile arguments, not {self.compile!r}.")

    @property
    def compiles(self) -> bool:
        return self.compile is not False

    @property
    def judges_gradients(self) -> bool:
        return self.backward or self.loss is not None or self.optimizer is not None

    @property
    def is_one_call(self) -> bool:
        """Whether a run is a plain call of the model, with one more for each of `later_inputs`."""
        # Anything else is judged call by call.
        return self.test is None and self.optimizer is None and self.generate is None

    def sized(self, sizes: Mapping[str, int]) -> "Hunt":
        """Returns this hunt with its sizes handed to each function that takes them. `sizes` override its own."""
        sizes = {**self.sizes, **sizes}

        def given(function: Callable[..., Any]) -> Any:
            taken = {name: size for name, size in sizes.items() if takes_keyword(function, name)}
            return functools.partial(function, **taken) if taken else function

        functions = {keyword: given(function) for keyword, function in self._sized_functions.items()}
        return replace(self, **functions, later_inputs=list(map(given, self.later_inputs)), sizes=sizes)

    @property
    def _sized_functions(self) -> dict[str, Callable[..., Any]]:
        return {keyword: function for keyword in ("model", "inputs", "test") if (function := getattr(self, keyword))}

    def _check_steps(self) -> None:
        if self.steps is not None and not (type(self.steps) is int and self.steps > 0):
            raise UsageError(f"steps= takes a positive whole number, not {self.steps!r}.")
        if self.steps and self.optimizer is None:
            raise UsageError(
                "steps= needs optimizer=, such as optimizer=lambda model: torch.optim.AdamW(model.parameters())."
            )
        if not isinstance(self.generate, Mapping | None):
            raise UsageError(f"generate= takes a dict such as {{'max_new_tokens': 16}}, not {self.generate!r}.")
        if self.generate is not None and self.judges_gradients:
            raise UsageError("generate= has no backward pass. Leave out optimizer=, loss= and backward=.")
        if self.test and (self.optimizer or self.generate is not None):
            raise UsageError(
                "optimizer= and generate= need model=. With test=, the test trains or generates by itself."
            )

    def _check_later_inputs(self) -> None:
        if not (isinstance(self.later_inputs, list | tuple) and all(map(callable, self.later_inputs))):
            raise UsageError("later_inputs= takes a list of functions like inputs=, one for each further call.")
        if self.later_inputs and not self.is_one_call:
            raise UsageError("later_inputs= is for plain calls of model=. Leave out test=, optimizer= and generate=.")

    def _check_sizes(self) -> None:
        if not isinstance(self.sizes, Mapping):
            raise UsageError(f"sizes= takes a dict such as {{'batch': 8}}, not {self.sizes!r}.")
        for name, size in self.sizes.items():
            if not (isinstance(name, str) and name.isidentifier() and type(size) is int and size > 0):
                raise UsageError(f"sizes= takes names and positive whole numbers, not {name!r}: {size!r}.")
            if not any(takes_keyword(function, name) for function in self._sized_functions.values()):
                raise UsageError(f"sizes= has {name!r}, but no function takes it. Write inputs=lambda {name}: ...")

    def _check_changes(self) -> None:
        try:
            object.__setattr__(self, "changes", tuple(self.changes))
        except TypeError:
            raise UsageError("changes= takes a list. Put the change in [brackets].") from None
        for change in self.changes:
            if not isinstance(change, Change):
                raise UsageError(f"changes= takes Replace, Patch, Flag, Env, Toggle and Patcher, not {change!r}.")

    def _check_functions(self) -> None:
        for keyword in ("model", "inputs", "loss", "outputs", "setup", "test", "optimizer"):
            value = getattr(self, keyword)
            is_built_model = keyword == "model" and hasattr(value, "named_modules") and not isinstance(value, type)
            if value is not None and (is_built_model or not callable(value)):
                raise UsageError(f"{keyword}= takes a function, not a {type(value).__name__}: {keyword}=lambda: ...")
        if self.test is None:
            if self.model is None or self.inputs is None:
                raise UsageError("A Hunt needs model= and inputs=, or test=.")
        elif self.model or self.inputs:
            raise UsageError("test= replaces model= and inputs=. Give one or the other.")
        elif any(isinstance(change, Replace) for change in self.changes):
            raise UsageError("Replace needs model= to find its sites. With test=, use Patch.")
        elif self.judges_gradients or self.outputs:
            raise UsageError("backward=, loss= and outputs= need model=. With test=, the test does the judging.")

    def _check_numbers(self) -> None:
        if not isinstance(self.seed, int):
            raise UsageError(f"seed= takes a whole number, not {self.seed!r}.")
        for keyword, least in (("timeout", 0.001), ("atol", 0), ("rtol", 0), ("slower_than", 0.001)):
            value = getattr(self, keyword)
            if value is not None and not (isinstance(value, int | float) and least <= value < math.inf):
                raise UsageError(f"{keyword}= takes a positive number, not {value!r}.")


def takes_keyword(function: Callable[..., Any], name: str, only_by_name: bool = False) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    # A module class without an __init__ of its own shows **kwargs, and takes none.
    is_open = not (only_by_name or isinstance(function, type))
    return name in parameters or (is_open and any(each.kind == each.VAR_KEYWORD for each in parameters.values()))


def required_arguments(function: Any) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)
