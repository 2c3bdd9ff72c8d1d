"""`kbisect.CudaKernel`: CUDA source that can be called like the PyTorch function which it stands for."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from kbisect.errors import UsageError, did_you_mean
from kbisect.model.declaration import required_arguments
from kbisect.oracle.leaves import flatten, map_tensors
from kbisect.oracle.parts import parameters_of
from kbisect.workloads.cuda.compiler import Binary, compile_source, included_files, own_folders
from kbisect.workloads.cuda.launch import (
    Guarded,
    Launch,
    check_bands,
    current_arch,
    poison_shared_memory,
    start,
    typed_arguments,
)
from kbisect.workloads.cuda.shipped import SHIPPED

# Set under compute-sanitizer, which needs line numbers, and would take a write to a band for a legal one.
SANITIZING = "KBISECT_SANITIZING"


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """A raw CUDA kernel, its launch, and the PyTorch function that it must agree with. See docs/cuda.md."""

    source: str | os.PathLike[str]  # the text, or a file
    entry: str | Sequence[str]
    launch: Callable[..., Launch | Sequence[Launch]]  # of the inputs, then the outputs
    reference: Callable[..., Any]
    suites: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    _: KW_ONLY
    name: str | None = None
    outputs: Callable[..., Any] | None = None  # tensors like the outputs; by default, like the reference's
    options: Mapping[str, Any] = field(default_factory=dict)  # of cuda.core.ProgramOptions
    guarded: bool = True
    path: Path = field(default=Path("kernel.cu"), repr=False)  # what messages call the source

    _shapes: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    device_type: ClassVar[str] = "cuda"

    def __post_init__(self) -> None:
        if not (self.entry and all(isinstance(entry, str) for entry in self.entries)):
            raise UsageError(f"entry= takes the name of a __global__ function, or a list of them, not {self.entry!r}.")
        if not (callable(self.launch) and callable(self.reference)):
            raise UsageError("launch= and reference= take functions: launch=lambda x, y: kbisect.Launch(...).")
        if not (isinstance(self.suites, Mapping) and all(map(callable, self.suites.values()))):
            raise UsageError("suites= takes a dict of functions, such as {'odd': lambda: torch.randn(7, 1000)}.")
        if not isinstance(self.source, str) or (self.source.endswith((".cu", ".cuh")) and "\n" not in self.source):
            self._read(Path(self.source))

    @staticmethod
    @functools.cache
    def shipped(name: str) -> "CudaKernel":
        if name not in SHIPPED:
            raise UsageError(
                f"No kernel {name!r} ships with kbisect.{did_you_mean(name, SHIPPED)} They are: {', '.join(SHIPPED)}."
            )
        return CudaKernel(Path(__file__).parent / "kernels" / f"{name}.cu", *SHIPPED[name], name=name)

    @property
    def __name__(self) -> str:
        return self.name or self.entries[0].partition("<")[0]

    @property
    def entries(self) -> tuple[str, ...]:
        return (self.entry,) if isinstance(self.entry, str) else tuple(self.entry)

    @property
    def text(self) -> str:
        return str(self.source)

    @property
    def files(self) -> list[Path]:
        own = [self.path] if self.path.is_absolute() else []
        return own + included_files(self.text, own_folders(self.path, self.options))

    @functools.cached_property
    def binary(self) -> Binary:
        options = {**self.options, **({"lineinfo": True} if SANITIZING in os.environ else {})}
        return compile_source(self.text, self.path, self.entries, options.pop("arch", current_arch()), options)

    def edited(self, text: str) -> "CudaKernel":
        return dataclasses.replace(self, source=text)

    def check_launches(self, *inputs: Any) -> None:
        """Checks, without a GPU, that it compiles and that each launch has the arguments which its kernel takes."""
        for entry, launch in self._launches(inputs, self.outputs_like(inputs)):
            typed_arguments(entry, self.binary.parameters[entry], launch.args)

    def __call__(self, *inputs: Any) -> Any:
        """Runs it. In a `Replace`, the module's parameters follow the inputs, as far as the reference asks for more."""
        if inputs and isinstance(inputs[0], torch.nn.Module):
            count = max(required_arguments(self.reference) or 0, len(inputs) - 1)
            inputs = (*inputs[1:], *parameters_of(inputs[0]))[:count]
        return self.run(inputs, self.outputs_like(inputs))

    def outputs_like(self, inputs: tuple[Any, ...]) -> Any:
        """Returns meta tensors like the outputs, which are learnt once for each shape of the inputs."""
        leaves = flatten(inputs, "").values()
        key = tuple((each.shape, each.dtype) if torch.is_tensor(each) else each for each in leaves)
        if key not in self._shapes:
            with torch.no_grad():  # on zeros, since a right answer left in freed memory could pass for the kernel's
                made = (self.outputs or self.reference)(*map_tensors(torch.zeros_like, inputs))
            self._shapes[key] = map_tensors(lambda like: torch.empty(like.shape, dtype=like.dtype, device="meta"), made)
        return self._shapes[key]

    @torch.no_grad()
    def run(self, inputs: tuple[Any, ...], like: Any) -> Any:
        tensors = [each for each in inputs if torch.is_tensor(each)]
        device = tensors[0].device if tensors else torch.device(self.device_type)
        if device.type != self.device_type:
            raise TypeError(f"{self.__name__} is a CUDA kernel, and was given a tensor on the {device}")
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            if self._is_guarded:
                return self._call_guarded(inputs, like, device)
            outputs = map_tensors(lambda each: torch.empty(each.shape, dtype=each.dtype, device=device), like)
            self._start_all(inputs, outputs)
            return outputs

    def start(self, entry: str, launch: Launch) -> None:
        if self._is_guarded:
            poison_shared_memory()
        start(self.binary, entry, launch)

    @property
    def _is_guarded(self) -> bool:
        return self.guarded and SANITIZING not in os.environ

    def _call_guarded(self, inputs: tuple[Any, ...], like: Any, device: torch.device) -> Any:
        pairs: list[tuple[torch.Tensor, Guarded]] = []

        def guard(kind: str, tensor: torch.Tensor) -> torch.Tensor:
            number = sum(buffer.name.startswith(kind) for _, buffer in pairs)
            pairs.append((tensor, Guarded(tensor, f"{kind} {number}", kind == "output", device)))
            return pairs[-1][1].tensor

        copies = map_tensors(functools.partial(guard, "input"), inputs)
        given = list(pairs)
        outputs = map_tensors(functools.partial(guard, "output"), like)
        self._start_all(copies, outputs)
        check_bands([buffer for _, buffer in pairs], outputs)  # it waits, and so raises the kernel's own fault
        for tensor, buffer in given:
            if 0 not in tensor.stride():
                tensor.data.copy_(buffer.tensor)  # the kernel may have written to it
        return map_tensors(torch.clone, outputs)

    def _start_all(self, inputs: tuple[Any, ...], outputs: Any) -> None:
        for entry, launch in self._launches(inputs, outputs):
            self.start(entry, launch)

    def _launches(self, inputs: tuple[Any, ...], outputs: Any) -> list[tuple[str, Launch]]:
        launches = as_tuple(self.launch(*inputs, *as_tuple(outputs)))
        for launch in launches:
            if not isinstance(launch, Launch):
                raise TypeError(f"launch= must return a kbisect.Launch, or a list of them, not {launch!r:.60}")
            if launch.entry not in (None, *self.entries):
                raise TypeError(f"{launch.entry!r} is launched, but entry= lists only {', '.join(self.entries)}")
        return [(launch.entry or self.entries[0], launch) for launch in launches]

    def _read(self, path: Path) -> None:
        """Reads the source from a file. A relative path is first looked for beside the Python file that names it."""
        callers = (Path(frame.filename) for frame in inspect.stack(0))
        internal = (__file__, dataclasses.__file__)
        folder = next(each.parent for each in callers if each.is_file() and str(each) not in internal)
        path = folder / path if (folder / path).is_file() else path
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise UsageError(f"Cannot read the CUDA source {path}: {error.strerror}.") from None
        object.__setattr__(self, "source", text if text.endswith("\n") else text + "\n")
        object.__setattr__(self, "path", path.absolute())


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
