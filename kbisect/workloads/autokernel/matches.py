"""Finding where a model has work for each type of kernel, and making the changes that hand it over."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from kbisect.changes.flags import resolve
from kbisect.changes.swaps import Function
from kbisect.execution.loader import import_file
from kbisect.instrument.patches import patch
from kbisect.oracle.leaves import flatten
from kbisect.oracle.parts import modules_of, parameters_of
from kbisect.oracle.suites import randomise_parameters
from kbisect.workloads.autokernel.forms import FORMS, HAS_A_SITE, REFERENCES, ROTARY, Form

_loaded: dict[Path, Callable[..., Any]] = {}
_ROTARY_NAME = re.compile(r"apply\w*(?:rot|rope)|^(?:rope|rotary\w*)$", re.IGNORECASE)
_MOST_ROUNDINGS, _LEAST_ALLOWED = 8, 2e-5
_is_converting = False  # a kernel's own calls to torch are not the model's


class KernelFile:
    def __init__(self, path: Path, root: Path) -> None:
        self.__name__ = "kernel_fn"
        self.defined_in, self._root = path, root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    @property
    def search_path(self) -> list[str]:
        """The project's root, if the file may import the `kernels` package there, as CUDA kernels do."""
        needs_root = (self._root / "kernels").is_dir() and b"kernels" in self.defined_in.read_bytes()
        return [str(self._root)] if needs_root else []

    def takes(self, *args: object) -> bool:
        try:
            inspect.signature(self.load()).bind(*args)
        except TypeError:
            return False
        except ValueError:  # it has no signature to go by
            pass
        return True

    def load(self) -> Callable[..., Any]:
        if self.defined_in not in _loaded:
            # Hugging Face has a `kernels` package too, which is hidden while the project's own is imported.
            theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "kernels"}
            usual = list(sys.path)
            sys.path[:0] = self.search_path
            try:
                module = import_file(self.defined_in)
            finally:
                sys.path[:] = [*usual, str(self.defined_in.parent), *self.search_path]
                sys.modules.update(theirs)
            if not callable(getattr(module, "kernel_fn", None)):
                raise ImportError(f"{self.defined_in.name} defines no kernel_fn")
            _loaded[self.defined_in] = module.kernel_fn
        return _loaded[self.defined_in]


def mark_sites(model: torch.nn.Module) -> torch.nn.Module:
    for module in modules_of(model):
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor) and any(
            form.fits and form.fits(module) for form in FORMS.values()
        ):
            setattr(weight, HAS_A_SITE, True)
    return model


def matches(model: torch.nn.Module, run: Callable[[], object], types: Collection[str]) -> dict[tuple[str, str], str]:
    """Returns, by kernel type and place (a site or a function's name), the form that gave that place's own result."""
    errors: dict[tuple[str, str], dict[str, float]] = {}
    shapes: dict[str, torch.Size | None] = {}

    def tried(
        place: str, forms: dict[str, Form], original: Function, first: tuple[Any, ...], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        for name, form in forms.items() if not _is_converting else ():
            known = errors.setdefault((form.kernel_type, place), {})
            if name not in known and (error := _error(form, (*first, *args), kwargs, result)) is not None:
                known[name] = error
                shapes.setdefault(place, args[0].shape if first and args else None)
        return result

    wanted = {name: form for name, form in FORMS.items() if form.kernel_type in types}
    with ExitStack() as undo:
        for site, module in model.named_modules():
            if forms := {name: form for name, form in wanted.items() if form.fits and form.fits(module)}:
                undo.enter_context(patch(module, "forward", partial(tried, site, forms, module.forward, (module,))))
        for call in dict.fromkeys(call for form in wanted.values() for call in form.calls):
            forms = {name: form for name, form in wanted.items() if call in form.calls}
            for dotted_name in _rotary_functions(model) if call == ROTARY else [call]:
                slot = resolve(dotted_name)
                undo.callback(slot.set, slot.get())
                slot.set(_as_function(partial(tried, dotted_name, forms, slot.get(), ())))
        run()
    for (_, place), known in errors.items():
        for name in [name for name, error in known.items() if error <= 1 and FORMS[name].fits]:
            known[name] = _error_on_a_probe(FORMS[name], model.get_submodule(place), shapes[place])
    best = {key: min(known, key=known.__getitem__) for key, known in errors.items() if known}
    return {key: name for key, name in best.items() if errors[key][name] <= 1}


@dataclass
class Adapted:
    form: Form
    kernel: KernelFile
    original: Function | None  # None for a module's own forward

    @property
    def reference(self) -> Function:
        return REFERENCES[self.form.kernel_type]

    def around(self, kernel: Function) -> Function:
        def trimmed(*args: Any, **kwargs: Any) -> Any:
            if self.form.kernel_type.endswith("norm") and not self.kernel.takes(*args):
                args = args[:-1]  # a norm's kernel need not take eps
            return kernel(*args, **kwargs)

        def replacement(*args: Any, **kwargs: Any) -> Any:
            result = None if _is_converting else _converted(self.form, trimmed, args, kwargs)
            return (self.original or type(args[0]).forward)(*args, **kwargs) if result is None else result

        replacement.adapted = self  # type: ignore[attr-defined]
        return replacement


def _converted(form: Form, kernel: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    global _is_converting
    if not _takes(form.convert, len(args), tuple(kwargs)):
        return None
    _is_converting = True
    try:
        return form.convert(kernel, *args, **kwargs)
    finally:
        _is_converting = False


@cache
def _takes(convert: Function, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(convert).bind(*[None] * (count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _error(form: Form, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> float | None:
    """Returns a form's error over what rounding explains, or None if the form declines this one call."""
    try:
        if (ours := _converted(form, REFERENCES[form.kernel_type], args, kwargs)) is None:
            return None
        errors = []
        for got, wanted in zip(flatten(ours, "").values(), flatten(result, "").values(), strict=True):
            allowed = max(_MOST_ROUNDINGS * torch.finfo(wanted.dtype).eps, _LEAST_ALLOWED)
            size = float(wanted.float().nan_to_num(0, 0, 0).norm()) or 1.0
            error = float((got.float() - wanted.float()).nan_to_num(0, 0, 0).norm()) / size / allowed
            errors.append(error if (got.shape, got.dtype) == (wanted.shape, wanted.dtype) else float("inf"))
        return max(errors)
    except Exception:  # a form that does not fit fails in any way
        return float("inf")


def _error_on_a_probe(form: Form, module: torch.nn.Module, shape: torch.Size | None) -> float:
    """Returns a form's error on a float32 copy of the module, with random weights and inputs that are off centre."""
    # In a half type, on centred values and untrained weights, one norm would pass for another.
    if shape is None:
        return 0.0
    probe = copy.deepcopy(module).float()
    randomise_parameters(probe)
    device = next((weight.device for weight in parameters_of(probe)), None)
    x = 1 + 2 * torch.randn([min(size, 3) for size in shape[:-1]] + [shape[-1]], device=device)
    try:
        with torch.no_grad():
            error = _error(form, (probe, x), {}, probe.forward(x))
    except Exception:  # the module depends on more than the last dimension of its input
        return float("inf")
    return float("inf") if error is None else error


def _rotary_functions(model: torch.nn.Module) -> list[str]:
    homes = dict.fromkeys(type(module).__module__ for module in modules_of(model))
    return [
        f"{home}.{name}"
        for home in homes
        for name, value in vars(sys.modules.get(home, object)).items()
        if _ROTARY_NAME.search(name) and callable(value) and not isinstance(value, type)  # `kernels` makes it a module
    ]


def _as_function(call: Function) -> Function:
    """Wraps a callable in a real function, which alone becomes a method when it is set on a class."""
    return lambda *args, **kwargs: call(*args, **kwargs)
