"""Kernels that have no original, as things that can be called again: autograd functions, custom ops and plain ones."""

import functools
import inspect
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import torch

from kbisect.changes.swaps import Function
from kbisect.changes.wrappers import bare
from kbisect.execution.calls import Call
from kbisect.instrument import internals
from kbisect.model.trial import Check
from kbisect.oracle.guards import call_backend


@dataclass
class Kernel:
    """A function that launches kernels, or that a reference is known for."""

    function: Any
    is_opaque: bool = True  # some of its work is not done by torch's own ops
    reference: Function | None = None  # takes the same arguments

    # In this order: a kernel that does not agree with itself can be held against nothing else.
    checks: ClassVar[tuple[Check, ...]] = (
        *(Check.MEMORY, Check.REPEAT, Check.FINITE, Check.LAYOUT, Check.CONFIG),
        *(Check.REFERENCE, Check.GRADIENT),
    )
    is_stock: ClassVar[bool] = False  # plain torch, which a pass need not have judged

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def made_fit(self, call: Call, output: Any) -> Call | None:
        """Returns a real call as it is to be checked, or None if no check can say anything of it."""
        return call

    @property
    def forward(self) -> Function | None:
        """Its forward pass, as code that autograd can follow. None if it has no backward pass of its own."""
        return None

    @property
    def code(self) -> Any:
        """The function in which a person would look for it."""
        return inspect.unwrap(bare(self.function))

    @property
    def dotted_name(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"

    @property
    def expression(self) -> str:
        """Python that gives the kernel, in a process that has run the script."""
        return f"pkgutil.resolve_name({f'{self.function.__module__}:{self.function.__qualname__}'!r})"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def place(self, is_backward: bool) -> tuple[str, int] | None:
        """Returns the file and the line of its code, or of its backward pass."""
        code = getattr(inspect.unwrap((is_backward and self._backward) or self.code), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else None

    @property
    def _backward(self) -> Any:
        return None


class AutogradFunction(Kernel):
    """A subclass of `torch.autograd.Function`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function.apply(*args, **kwargs)

    @property
    def forward(self) -> Function:
        def forward(*args: Any, **kwargs: Any) -> Any:
            context: Any = torch.autograd.function.FunctionCtx()
            context.needs_input_grad = tuple(getattr(each, "requires_grad", False) for each in args)
            return self.function.forward(*([context] if self._takes_context else []), *args, **kwargs)

        return forward

    @property
    def code(self) -> Any:
        return self.function.forward

    @property
    def expression(self) -> str:
        return f"{super().expression}.apply"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(list(inspect.signature(self.code).parameters.values())[self._takes_context :])

    @property
    def _backward(self) -> Any:
        return self.function.backward

    @property
    def _takes_context(self) -> bool:
        return self.function.setup_context is torch.autograd.Function.setup_context


class CustomOp(Kernel):
    """An op that has been registered with torch. Its `function` is its name, such as `mine.rmsnorm.default`."""

    @classmethod
    def of(cls, op: Any, reference: Function | None = None) -> "CustomOp":
        """Returns the kernel for an op, or for a packet's first overload."""
        name = str(op) if isinstance(op, internals.OpOverload) else f"{op}.{op.overloads()[0]}"
        return cls(name, False, reference)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs)

    @property
    def forward(self) -> Function:
        return lambda *args, **kwargs: call_backend(self._op, *args, **kwargs)

    @property
    def code(self) -> Any:
        return self._definition and self._definition._init_fn

    @property
    def dotted_name(self) -> str:
        return "::".join(self.function.split(".")[:2])

    @property
    def expression(self) -> str:
        return f"torch.ops.{self.function.removesuffix('.default')}"

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature(
            [inspect.Parameter(each.name, kind) for each in internals.schema_of(self._op).arguments]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles an op that was written in Python with its code, since another process has not registered it."""
        if (own := self._definition) is None:
            return CustomOp, (self.function, self.is_opaque, self.reference)
        parts = (own._init_fn, own._schema, own._backward_fn, own._setup_context_fn)
        return _registered, (self.dotted_name, self.function, self.is_opaque, self.reference, *parts)

    @property
    def _op(self) -> Any:
        namespace, name, overload = self.function.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)

    @property
    def _definition(self) -> Any:
        return internals.custom_ops.get(self.dotted_name)

    @property
    def _backward(self) -> Any:
        return self._definition and self._definition._backward_fn


def as_function(kernel: Kernel) -> Function:
    """Returns a kernel as a function that has the name, the place and the signature of its code."""
    if isinstance(kernel.function, FunctionType):
        return kernel.function

    def function(*args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs)

    functools.update_wrapper(function, kernel.code or kernel.function, updated=())
    with suppress(TypeError, ValueError):
        vars(function)["__signature__"] = inspect.signature(kernel)
    vars(function)["kernel"] = kernel
    return function


_REGISTERED: list[Any] = []  # torch holds a custom op only weakly


def _registered(name: str, overload: str, is_opaque: bool, reference: Function | None, *parts: Any) -> CustomOp:
    forward, schema, backward, setup = parts
    if name not in internals.custom_ops:
        written = [each.name for each in internals.parse_schema(f"op{schema}").arguments if each.is_write]
        _REGISTERED.append(op := torch.library.custom_op(name, forward, mutates_args=written, schema=schema))
        if backward:
            op.register_autograd(backward, setup_context=setup)
    return CustomOp(overload, is_opaque, reference)
