"""Where a run meets its tape: at each choice, each call of a model, each backward pass and each update."""

import functools
import gc
import itertools
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kbisect.changes.module_registry import has_weights, own_class
from kbisect.execution.trouble import own_work
from kbisect.instrument import internals
from kbisect.instrument.internals import patch_traced, uncompiled, uncompiled_name, untraced, without_dispatch_modes
from kbisect.instrument.patches import Scope, patch
from kbisect.model import quirks
from kbisect.model.places import DEMOS, PACKAGE, torch_folder
from kbisect.model.trial import Steps
from kbisect.oracle.choices import Choice, intercepting, listening
from kbisect.oracle.conditions import Settings, optimizer_settings, precision_settings, samples_in, weight_sums
from kbisect.oracle.float64 import Float64Mode, widen, widened_for_a_call
from kbisect.oracle.heads import Calibrator, TapeHead
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import (
    GRADIENT,
    LOSS,
    UPDATED,
    Leaves,
    Observed,
    checksum,
    dense,
    generator_hash,
    is_inexact,
    local,
    map_tensors,
    named_tensors,
    narrowest,
)
from kbisect.oracle.nudges import NudgingMode
from kbisect.oracle.parts import modules_of, parameters_of
from kbisect.oracle.reference import Reference
from kbisect.oracle.shards import own_parts, placements_of, shards_of, share_out, summed
from kbisect.oracle.tape import BACKWARD, CALL, UPDATE, EventKind, Tape
from kbisect.oracle.weights import Matching, Weights, loss_scale_of, print_of, weights_of

T = TypeVar("T")
_NOT_THE_USERS = (f"{PACKAGE}{os.sep}", torch_folder())
_LOOSE = "parameter "  # begins the name of an optimizer's weight that belongs to no model
_AFTERWARDS = " after the call"


@dataclass
class Lockstep:
    head: TapeHead = field(default_factory=lambda: TapeHead(Tape()))
    aside: Scope = nullcontext  # is held while the oracle works
    whole: bool = False  # in float64, widen all weights before a call
    counts: Steps = field(default_factory=lambda: Steps(calls=0, backwards=0, updates=0))
    matching: Matching = field(default_factory=Matching)
    watching: Scope = nullcontext  # is held round the run, in a diff
    will_train: bool = False  # so the calls before its first backward pass are no steps
    notes_settings: bool = False
    wrappers: Callable[[], list[torch.nn.Module]] | None = (
        None  # torch's. With this, the head meets each update before it
    )
    spans_versions: ClassVar[bool] = False  # the reference ran other source, so its lines say nothing

    def __post_init__(self) -> None:
        # Held weakly, since a script may drop a model to make room. Each has the prefix of its weights' names.
        self._models = weakref.WeakKeyDictionary[torch.nn.Module, str]()
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._called: set[str] = set()  # the prefixes of the models that have been called since the last backward pass
        self._prefixes = (f"model {number}: " if number > 1 else "" for number in itertools.count(1))
        self._summed = weakref.WeakSet[torch.nn.Module]()  # those whose initial weights have been noted
        self._printed: set[str] = set()
        self._usual_names: dict[str, str] = {}  # the reference's, for weights that have others in this run
        self._met: set[str] = set()  # the weights whose gradients a backward pass has made
        self._has_met_optimizers = False  # in this step
        self._types: set[torch.dtype] = set()
        self._mode: Float64Mode | None = None  # in the calls and the backward passes alone
        self._is_paused = self._is_in_call = self._is_in_backward = self._has_gradients = False
        self._owner, self._first_draws = (os.getpid(), threading.get_ident()), ""
        self._depth, self._has_batch = 0, False  # of calls in progress; whether this step has been given its batch
        self._has_teacher = False  # a call since the last backward pass has given results with no gradient
        self._stepped: list[torch.optim.Optimizer] = []  # since the last update was met
        self._consumed: Weights = {}  # the gradients that optimizers have used up within a backward pass
        self._real_weights: Weights = {}  # during a backward pass, the weights behind any wide stand-ins
        self._due: Weights = {}  # those whose update is yet to be met, which their model may not live to see
        self._settings: Settings = {}
        self._noted_after = 0  # how many backward passes there had been when those were noted
        self._before_update: list[str] = []  # the weights' checksums, where a change may alter the steps
        self._is_checked = False  # a loss scaler watches the optimizer that stepped last
        self._module_call = torch.nn.Module.__call__  # as it was before calls were met

    @property
    def narrowest(self) -> torch.dtype:
        return narrowest(*self._types, self._mode.narrowest if self._mode else torch.float64)

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        is_needed = self.head.makes_choices
        with (
            intercepting() if is_needed else nullcontext(),
            listening(self._choose if is_needed else None),
            self.watching(),
        ):
            yield

    @property
    def known_models(self) -> list[torch.nn.Module]:
        return list(self._models)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    @property
    def trains(self) -> bool:
        return bool(self.will_train or self._optimizers or self.counts["backwards"])

    @property
    def is_in_workload(self) -> bool:
        """Whether the running code is the workload's, and not a data loader's thread or the oracle's own work."""
        return internals.backward_task() >= 0 if self._is_in_backward else self._is_own_thread and not self._is_paused

    @contextmanager
    def steps(self, model: Any, meets_calls: bool) -> Iterator[None]:
        """Hooks backward passes and updates, and with `meets_calls` calls too. Else the run is one call of `model`."""
        if isinstance(model, torch.nn.Module):
            self._know(model)
        self._first_draws = generator_hash()
        backward, grad, call = torch.autograd.backward, torch.autograd.grad, torch.nn.Module.__call__
        self._module_call = call
        add_group, enter_autocast = torch.optim.Optimizer.add_param_group, torch.autocast.__enter__

        def on_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._is_paused or not self._is_own_thread:
                return backward(tensors, *args, **kwargs)
            return self._backward(backward, tensors, args, kwargs)

        @functools.wraps(grad)
        def on_grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_transformed = torch.compiler.is_compiling() or internals.is_transforming()
            if self._is_paused or self._depth or is_transformed or not self._is_own_thread:
                return grad(outputs, inputs, *args, **kwargs)
            return self._grad(grad, outputs, inputs, args, kwargs)

        def on_autocast(region: Any) -> Any:
            if region._enabled and not torch.compiler.is_compiling():
                self.note_autocast(region.fast_dtype)
            return enter_autocast(region)

        def on_group(optimizer: Any, param_group: dict[str, Any]) -> None:
            add_group(optimizer, param_group)
            if not (self._is_paused or any(each() is optimizer for each in self._optimizers[-1:])):
                self._optimizers.append(weakref.ref(optimizer))

        def before_step(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if torch.compiler.is_compiling() or not self._sees_steps:
                return None
            return self._before_step(optimizer, args, kwargs)

        def after_step(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling() and self._sees_steps:
                self._after_step(optimizer)

        def on_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # torch.compile keeps the `__call__` that it finds, so this can be reached from inside a call too.
            if torch.compiler.is_compiling() or internals.is_jit_tracing() or not self.is_event(module):
                return call(module, *args, **kwargs)
            return self.outermost(module, args, kwargs)

        with ExitStack() as stack:
            stack.enter_context(patch_traced(torch.autograd, "backward", untraced(on_backward)))
            stack.enter_context(patch(torch.optim.Optimizer, "add_param_group", untraced(on_group)))
            stack.enter_context(patch_traced(torch.autograd, "grad", untraced(on_grad, with_callees=False)))
            stack.enter_context(patch(torch.autocast, "__enter__", untraced(on_autocast)))
            stack.enter_context(register_optimizer_step_pre_hook(untraced(before_step)))
            stack.enter_context(register_optimizer_step_post_hook(untraced(after_step)))
            if meets_calls:
                stack.enter_context(patch(torch.nn.Module, "__call__", untraced(on_call, with_callees=False)))
            yield
            self.finish()

    def finish(self) -> None:
        """Meets the run's last update, if that is still due."""
        if self._stepped or (self._has_gradients and self.head.is_at(UPDATE)):
            self._update()

    def own_name(self, weight: str) -> str:
        """Returns what this run's models call a weight that goes by the reference's name."""
        return next((own for own, usual in self._usual_names.items() if usual == weight), weight)

    def detach(self) -> None:
        """Lets the run go on by itself."""
        self._owner, self.head = (0, 0), TapeHead(Tape())

    def note_autocast(self, dtype: torch.dtype) -> None:
        self._types.add(dtype)
        self.head.autocast = dtype if dtype.itemsize < 4 else self.head.autocast

    @untraced
    def is_event(self, called: Any) -> bool:
        return self._is_own_thread and not (self._is_paused or self._is_in_call)

    @untraced
    def outermost(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs and meets the outermost call of a module or a function. Inside it, modules are as torch made them."""
        with patch(torch.nn.Module, "__call__", self._module_call), patch(self, "_is_in_call", True):
            return self._call(called, args, kwargs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Meets no events, while the oracle's own work runs the user's code."""
        with patch(self, "_is_paused", True), listening(None):
            yield

    @property
    def _is_own_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    @property
    def _sees_steps(self) -> bool:
        return self._is_in_backward or self._is_own_thread  # a GPU's backward pass has a thread of its own

    def _choose(self, choice: Choice) -> Any:
        if self._owner == (0, 0):
            return choice.decide()
        with self.aside(), own_work(), internals.without_function_modes():
            return self.head.choose(choice, _site())

    def _call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stepped or (self._has_gradients and (not self._optimizers or self._has_updated_unseen)):
            self._update()  # by some of the optimizers, by hand, or by a compiled one
        site, model, is_training = _site(), uncompiled(module), torch.is_grad_enabled()
        with self.oracle():
            is_new = isinstance(model, torch.nn.Module) and model not in self._summed and self.notes_settings
            weights = weight_sums(model) if is_new and not self.counts["updates"] else {}
            if isinstance(model, torch.nn.Module):
                self._know(model)
                self._summed.add(model)
            inputs = {name: local(each) for name, each in named_tensors((args, kwargs), "input").items()}
            batch = self._batch(inputs)
            site = _likeness(model, inputs) if self.spans_versions else self.head.locate(site, batch)
            self._types |= {leaf.dtype for leaf in inputs.values() if leaf.is_floating_point()}
            tokens = {name: x for name, x in inputs.items() if not is_inexact(x) and x.layout == torch.strided}
            given = {name: leaf.clone() for name, leaf in tokens.items()}
            # Floats that come after a teacher's call may be its results, which are no data.
            data = tokens if self._has_batch and self._has_teacher else inputs
            samples = samples_in(data) if self.notes_settings and is_training else {}
            reference = self.head.ahead(CALL, site)
            expected = reference.whole_leaves if reference and self.head.is_led else {}
            self._check_batch(batch, reference)
            is_new_batch = not self.counts["calls"] or (self.trains and is_training and not self._has_batch)
            self._has_batch |= is_training
            # A token that was sampled otherwise is judged here, and does not make all that follows differ.
            forced = {
                id(leaf): expected[name].to(leaf, copy=True)
                for name, leaf in tokens.items()
                if name in expected and expected[name].shape == leaf.shape and not leaf.equal(expected[name].to(leaf))
            }
        if forced:
            args, kwargs = map_tensors(lambda tensor: forced.get(id(tensor), tensor), (args, kwargs))
        with patch(self, "_depth", self._depth + 1):
            output = self._call_in_float64(module, args, kwargs) if self.head.is_wide else module(*args, **kwargs)
        with self.oracle():
            outputs = named_tensors(output, "output") or named_tensors(output, "output", opens_objects=True)
            # The compiler turns a write to an argument into a copy afterwards, which it may get wrong or leave out.
            after = named_tensors((args, kwargs), "input") if _is_compiled(module) else {}
            results = given | outputs | {name + _AFTERWARDS: leaf for name, leaf in after.items()}
            settings = precision_settings() if self.notes_settings else {}
            observed = Observed(results, batch=batch, is_new_batch=is_new_batch, settings=settings)
            self._meet(CALL, site, replace(observed, weights=weights, samples=samples))
            self.counts["calls"] += 1
            self._has_teacher |= not any(x.requires_grad for x in outputs.values())
            self.head.step += not self.trains and not any(x.requires_grad for x in outputs.values())
        if not (self.head.is_wide and reference):
            return output
        # What is done with the result then runs as it did in the reference.
        types = {name: leaf.dtype for name, leaf in reference.observed.results.items()}
        narrow = {id(leaf): types[name] for name, leaf in outputs.items() if name in types}
        return map_tensors(lambda tensor: tensor.to(narrow.get(id(tensor), tensor.dtype)), output)

    @property
    def _has_updated_unseen(self) -> bool:
        """Whether the reference updated here. If a change puts the update off, the weights are as they were."""
        if not self.head.is_at(UPDATE):
            return False
        with self.oracle():
            return not self._before_update or self._before_update != self._checksums()

    def _checksums(self) -> list[str]:
        return [checksum(each) for each in self._weights.values()] if self.notes_settings else []

    def _batch(self, inputs: Leaves) -> dict[str, str]:
        """Returns what to keep of a call's inputs."""
        return {}

    def _check_batch(self, batch: dict[str, str], reference: Reference | None) -> None:
        pass

    def _call_in_float64(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        models = [module] if isinstance(module, torch.nn.Module) else list(self._models)
        tensors = (*(weight for model in models for weight in parameters_of(model)), *given)
        types = [each.dtype for each in tensors if each.is_floating_point()]
        kind = NudgingMode if self.head.is_nudged else Float64Mode
        self._mode = mode = self._mode or kind(next(iter(types), torch.get_default_dtype()))
        if self.head.is_nudged:
            with mode:
                return module(*args, **kwargs)
        wide = {id(each): widen(each) for each in given}
        versions = {key: internals.version_of(each) for key, each in wide.items() if not each.is_inference()}
        with widened_for_a_call(models, self.whole), mode:
            output = module(
                *(wide.get(id(each), each) for each in args),
                **{name: wide.get(id(each), each) for name, each in kwargs.items()},
            )
        for each in given:
            copy, version = wide[id(each)], versions.get(id(each))
            if copy is not each and (version is None or internals.version_of(copy) > version):  # it may be written to
                each.data.copy_(copy)
        return output

    def _backward(self, backward: Callable[..., None], roots: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._stepped:
            self._update()
        with self._in_backward():
            backward(roots, *self._seeded(roots, args, kwargs.get("grad_tensors")), **kwargs)
        with self.oracle():
            self._forget_dropped_models()
            weights = self._weights
            for weight in weights.values() if self._mode else ():  # one that autograd had to lay out anew is wide
                weight.grad = None if weight.grad is None else weight.grad.to(weight.dtype)
            gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
            gradients, self._consumed = gradients | self._consumed, {}
            self._met |= gradients.keys()
            self._meet_gradients(roots, weights, gradients)
        if self._stepped:
            self._update()

    def _grad(self, grad: Callable[..., Any], roots: Any, inputs: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Meets a call of `torch.autograd.grad` as a backward pass."""
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        with self._in_backward():
            found = grad(roots, inputs, *self._seeded(roots, args, kwargs.get("grad_outputs")), **kwargs)
        if not isinstance(found, tuple):
            return found
        with self.oracle():
            weights = self._weights
            known = {id(weight): name for name, weight in weights.items()}
            sources = inputs if isinstance(inputs, tuple | list) else [inputs]
            names = [known.get(id(each), f"input {place}") for place, each in enumerate(sources)]
            copies = {name: each.clone() for name, each in zip(names, found, strict=True) if each is not None}
            others = {GRADIENT + name: each for name, each in copies.items() if name not in weights}
            own = {name: each.to(weights[name].dtype) for name, each in copies.items() if name in weights}
            self._met |= weights.keys()  # the script hands these on as it likes
            self._meet_gradients(roots, weights, own, others)
        # One that is part of a further graph must stay what it is.
        return tuple(
            each if each is None or each.requires_grad else own.get(name, each)
            for name, each in zip(names, found, strict=True)
        )

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        with ExitStack() as stack:
            # In float64, stand-ins are about to take the places of some weights.
            for name, value in {"_real_weights": self._weights, "_is_paused": True, "_is_in_backward": True}.items():
                stack.enter_context(patch(self, name, value))
            if self._mode and self.head.is_wide:  # a checkpoint runs the forward pass again
                models = () if self.head.is_nudged else self._models
                stack.enter_context(widened_for_a_call(models, self.whole, keeps_buffers=False))
                stack.enter_context(self._mode)
            yield

    def _seeded(self, roots: Any, args: tuple[Any, ...], given: Any) -> tuple[Any, ...]:
        """Returns a backward pass's arguments. In float64 its first gradient must have the loss's own type."""
        if not (self._mode and self.head.is_wide and isinstance(roots, torch.Tensor)):
            return args
        with without_dispatch_modes():
            is_left_out = given is None and next(iter(args), None) is None
            return (torch.ones_like(roots), *args[1:]) if is_left_out else args

    def _meet_gradients(self, roots: Any, weights: Weights, gradients: Weights, others: Leaves | None = None) -> None:
        """Meets a backward pass, and overwrites `gradients` with the reference's, to keep the optimizer in step."""
        terms, totals = gradients, {name: summed(each) for name, each in gradients.items()}
        whole, gradients, placements = weights, totals, placements_of(_named(GRADIENT, totals))
        weights, gradients = own_parts(whole), own_parts(whole, gradients)
        # A gradient that FSDP has yet to shard goes with no shard of the weights.
        gradients = {
            name: each for name, each in gradients.items() if name in weights and each.shape == weights[name].shape
        }
        prints = {name: print_of(weights[name]) for name in gradients.keys() - self._printed}
        self._printed |= prints.keys()
        if (reference := self.head.ahead(BACKWARD, 0)) is None:
            shown = gradients
        else:
            shown = self.matching.gradients(reference.observed.prints, weights, gradients)
        loss = {LOSS: roots} if isinstance(roots, torch.Tensor) and roots.numel() == 1 else {}
        observed = Observed(loss, _named(GRADIENT, shown) | (others or {}), prints=prints, placements=placements)
        observed.may_be_skipped = bool(self._optimizers) and not self._stepped
        if reference := self._meet(BACKWARD, 0, observed):
            strided = {name: each for name, each in gradients.items() if each.layout == torch.strided}
            self.matching.scatter(_unnamed(GRADIENT, reference.observed.gradients), strided)
            for name, total in totals.items():
                share_out(total, terms[name])
        self.counts["backwards"] += roots is not None
        self._has_gradients |= bool(gradients)
        self._has_batch = self._has_teacher = False
        if self.head.is_at(UPDATE):
            self._due, self._before_update = whole, self._checksums()

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Meets what an optimizer is about to get. Returns its arguments, if it has wrapped their closure."""
        if self._is_in_backward:  # from a hook, which then drops the gradient
            with self.oracle():
                self._consume(optimizer)
            return None
        self._note_settings(optimizer)
        closure = kwargs.get("closure", next(iter(args[1:]), None))
        if not callable(closure):
            self._meet_optimizers()
        else:

            def met() -> Any:
                loss = closure()
                self._meet_optimizers()
                return loss

            return (args, kwargs | {"closure": met}) if "closure" in kwargs else ((args[0], met, *args[2:]), kwargs)
        return None

    def _meet_optimizers(self) -> None:
        """Meets the gradients that the optimizers hold, once in a step, where a backward pass does not show them."""
        if self._has_met_optimizers or self._is_paused or not self.counts["backwards"]:
            return
        self._has_met_optimizers = True
        with self.oracle():
            if self.wrappers is not None and not self.counts["updates"]:
                self._take_names(self.head.usual_names(own_parts(self._optimised(self._weights))))
            weights = self._weights
            held = self._optimised(weights)
            gradients = {name: each.grad for name, each in held.items() if each.grad is not None}
            # ZeRO moves the gradients into flat weights of the optimizer's own, which no backward pass reaches.
            if flat := {name: gradients[name] for name in gradients.keys() - self._met if name.startswith(_LOOSE)}:
                self._meet_gradients(None, weights, flat)
            if self.wrappers is None:
                if self.head.has_own_gradients:
                    with _unscaled(self.optimizers):
                        self._hand_over(held, gradients)
                return
            made = own_parts(held, gradients)
            parts = {
                name: dense(made[name]) if name in made else torch.zeros_like(each)
                for name, each in own_parts(held).items()
            }
            has_fsdp = any(own_class(part) is not type(part) for model in self._models for part in modules_of(model))
            shards = shards_of(weights, self.wrappers(), has_fsdp)
            observed = Observed(own_parts(weights), _named(GRADIENT, parts), shards=shards)
            observed.narrowest, observed.autocast = self.narrowest, self.head.autocast
            if reference := self.head.before_update(observed):
                for name, values in reference.observed.gradients.items():
                    observed.gradients[name].copy_(values)

    def _hand_over(self, weights: Weights, terms: Weights) -> None:
        """Meets the gradients that the optimizers hold, and gives them what the reference's optimizers were given."""
        totals = {name: summed(each) for name, each in terms.items()}
        own = own_parts(weights, totals)
        if not all(map(_is_foldable, own.values())):
            return
        shown = self.matching.gathered(own) if self.matching.has_moved else own
        observed = Observed({}, _named(GRADIENT, shown))
        observed.narrowest, observed.autocast = self.narrowest, self.head.autocast
        if reference := self.head.hand_over(observed):
            for name, gradient in observed.gradients.items():
                if reference.has_one_like(name, gradient):
                    gradient.copy_(reference.nearest(name, torch.zeros_like(gradient)))
            if self.matching.has_moved:
                self.matching.scatter(shown, own)
            for name, total in totals.items():
                share_out(total, terms[name])

    def _move_on(self, sums: Reference, weights: Weights) -> None:
        """Moves the weights from the last ones that were kept whole to the nearest that have the reference's sums."""
        shown = self.matching.gathered(weights) if self.matching.has_moved else weights
        for name, weight in _named(UPDATED, shown).items():
            if _is_foldable(weight) and sums.has_one_like(name, weight):
                moved = sums.nearest(name, weight)
                if name in sums.sampled:  # a sum is spread over its elements, but zeros among others may be a mask
                    moved = moved.where(moved.isfinite() & ((weight != 0) | ~weight.any()), weight)
                weight.copy_(moved)
        if self.matching.has_moved:
            self.matching.scatter(shown, weights)

    def _take_names(self, names: dict[str, str]) -> None:
        """Calls weights by the reference's names from now on. One that had such a name takes a name that is freed."""
        taken, freed = set(names.values()) - names.keys(), names.keys() - set(names.values())
        self._usual_names = names = names | dict(zip(sorted(taken), sorted(freed), strict=True))
        self._printed, self._met = ({names.get(name, name) for name in each} for each in (self._printed, self._met))

    def _note_settings(self, optimizer: torch.optim.Optimizer) -> None:
        self._noted_after = self.counts["backwards"]
        if self.notes_settings:
            with self.oracle():
                number = len(self._stepped)
                self._settings |= {f"{number} {key}": each for key, each in optimizer_settings(optimizer).items()}

    def _consume(self, optimizer: torch.optim.Optimizer) -> None:
        """Keeps the gradients that an optimizer is about to use up, and hands it the reference's."""
        own = set(map(id, weights_of(optimizer)))
        reference = self.head.ahead(BACKWARD, 0) if self.head.is_led else None
        expected = reference.whole_leaves if reference else {}
        for name, weight in self._real_weights.items():
            if id(weight) in own and weight.grad is not None:
                self._consumed[name], gradient = weight.grad.to(weight.dtype, copy=True), local(weight.grad)
                if (given := expected.get(GRADIENT + name)) is not None and given.shape == gradient.shape:
                    gradient.copy_(given)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Meets the update once each optimizer that has gradients has stepped. Else the next event meets it."""
        if self._noted_after != self.counts["backwards"] and not self._is_in_backward:
            self._note_settings(optimizer)  # its closure has only now made the gradients
        self._stepped.append(optimizer)
        self._is_checked = hasattr(optimizer, quirks.SCALER_MARK)
        if self._is_in_backward or self._depth:
            return
        waiting = (other for each in self._optimizers if (other := each()) and other not in self._stepped)
        if not any(weight.grad is not None for each in waiting for weight in weights_of(each)):
            self._update()
        else:
            self._due = self._weights

    @untraced
    def _update(self) -> None:
        settings, self._settings, self._stepped = self._settings, {}, []
        with self.oracle():
            weights = {name: each.data for name, each in own_parts(self._due or self._weights).items()}
            self._due, self._has_met_optimizers = {}, False
            own = {name: weight for name, weight in weights.items() if name in self._printed}
            follows = self.head.ahead(UPDATE, 0) is not None
            results = _named(UPDATED, self.matching.gathered(weights) if follows else own)
            observed = Observed(results, settings=settings, may_be_skipped=self._is_checked)
            if reference := self._meet(UPDATE, 0, observed):
                values = _unnamed(UPDATED, reference.observed.results)
                if follows:
                    self.matching.scatter(values, weights)
                else:
                    for name in values.keys() & own.keys():
                        own[name].copy_(values[name])
                if self.wrappers is None and (sums := self.head.moves_to()):
                    self._move_on(sums, weights)
            self.counts["updates"] += 1
            self._has_gradients, self.head.step = False, self.counts["updates"]
            if self.matching.unmatched:
                self.head.lose_step(self.matching.unmatched)

    def _meet(self, kind: EventKind, site: int, observed: Observed) -> Any:
        observed.results = {name: summed(each) for name, each in observed.results.items()}
        observed.placements |= placements_of(observed.results)
        for leaves in (observed.results, observed.gradients):
            leaves |= {name: dense(leaf) for name, leaf in leaves.items()}
        if isinstance(self.head, Calibrator):
            self.head.narrowest = self.narrowest
        observed.narrowest, observed.autocast = self.narrowest, None if kind == UPDATE else self.head.autocast
        observed.draws = now if (now := generator_hash()) != self._first_draws else ""
        return self.head.meet(kind, site, observed)

    def _forget_dropped_models(self) -> None:
        """Collects a model that has become garbage, whose old gradients must not linger in some runs by chance."""
        if len(self._models) > 1 and any(
            prefix not in self._called and any(each.grad is not None for each in parameters_of(model))
            for model, prefix in self._models.items()
        ):
            gc.collect()
        self._called.clear()

    def _know(self, model: torch.nn.Module) -> None:
        is_new = model not in self._models and not any(model in modules_of(each) for each in self._models)
        if is_new and has_weights(model):
            self._models[model] = next(self._prefixes)
        self._called.add(self._models.get(model, ""))
        self._types |= {weight.dtype for weight in parameters_of(model) if weight.is_floating_point()}
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self.note_autocast(torch.get_autocast_dtype(device))

    @property
    def _weights(self) -> Weights:
        named = [(prefix + name, each) for model, prefix in self._models.items() for name, each in _trained(model)]
        known = {id(weight) for _, weight in named}
        optimised = (each for optimizer in self.optimizers for each in weights_of(optimizer))
        others = {id(each): each for each in optimised if id(each) not in known and each.requires_grad}
        named += [(f"{_LOOSE}{number}", each) for number, each in enumerate(others.values())]
        return {self._usual_names.get(name, name): each for name, each in named}

    def _optimised(self, weights: Weights) -> Weights:
        ids = {id(each) for optimizer in self.optimizers for each in weights_of(optimizer)}
        return {name: each for name, each in weights.items() if id(each) in ids}

    @contextmanager
    def oracle(self) -> Iterator[None]:
        """Turns choices, modes and gradients off, for the oracle's own work in the midst of the user's."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a fault on the device is the workload's, and so is the wait
        with (
            self.aside(),
            own_work(),
            listening(None),
            without_dispatch_modes(),
            internals.without_function_modes(),
            torch.no_grad(),
        ):
            yield


def _site() -> int:
    """Returns a hash of the stack, equal in two runs if the same lines of the user's and their libraries led here."""
    frame: FrameType | None = sys._getframe(1)
    lines = []
    while frame and frame.f_code is not at_the_bottom.__code__:
        if not (path := frame.f_code.co_filename).startswith(_NOT_THE_USERS) or path.startswith(str(DEMOS)):
            lines.append((path.rpartition(os.sep)[2], frame.f_lineno))
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break  # a script's own first frame
        frame = frame.f_back
    return zlib.crc32(repr(lines).encode())


def _likeness(called: Any, inputs: Leaves) -> int:
    """Tells calls apart in a way that outlasts edits: by whether they have weights, and by their first input."""
    is_model = isinstance(called, torch.nn.Module) and has_weights(called)
    return zlib.crc32(repr((is_model, [tuple(each.shape) for each in inputs.values()][:1])).encode())


def at_the_bottom(run: Callable[[], T]) -> T:
    """Runs `run` as the bottom of the stack that sites are told by. What lies below differs between processes."""
    return run()


@contextmanager
def _unscaled(optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """Takes the loss scale out of the gradients for a while, where a fused optimizer is about to do that itself."""
    scales = [(each, scale) for each in optimizers if (scale := loss_scale_of(each)) is not None]
    scaled = [(local(each.grad), scale) for own, scale in scales for each in weights_of(own) if each.grad is not None]
    for gradient, scale in scaled:
        gradient.div_(scale.to(gradient.device))
    yield
    for gradient, scale in scaled:
        gradient.mul_(scale.to(gradient.device))


def _is_foldable(tensor: torch.Tensor) -> bool:
    return is_strided(tensor) and tensor.is_floating_point() and tensor.element_size() > 1


def _is_compiled(called: Any) -> bool:
    is_plain = isinstance(called, torch.nn.Module) and uncompiled(called) is called
    return not is_plain or bool(internals.compiled_call_of(called))


def _trained(model: torch.nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    return ((uncompiled_name(name), each) for name, each in model.named_parameters() if each.requires_grad)


def _named(prefix: str, tensors: Weights) -> Leaves:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _unnamed(prefix: str, leaves: Leaves) -> Weights:
    return {name.removeprefix(prefix): leaf for name, leaf in leaves.items()}
