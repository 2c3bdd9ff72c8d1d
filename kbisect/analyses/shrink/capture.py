"""Catching the call that fails, and keeping it in the scratch folder, where it can be run without the model."""

import math
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle
import torch

from kbisect.analyses.shadow.child import Shadow, StopRun, with_outcome
from kbisect.analyses.shrink.reshaping import Axis, axes_of, read_by_one_side
from kbisect.execution.calls import Call
from kbisect.model.places import is_user_file
from kbisect.model.rows import SavedCall, SiteRow
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.layouts import exact_copy, layout_in_words
from kbisect.oracle.leaves import map_tensors

_MOST_BYTES = 4 << 30
_WRONG = (Status.WRONG_RESULT, Status.WRONG_GRADIENT)


@dataclass
class Captured:
    change: str
    call: Call
    axes: list[Axis]

    @classmethod
    def load(cls, path: Path) -> "Captured":
        # Written by this very run of kbisect, in its private folder.
        return torch.load(path, weights_only=False)  # type: ignore[no-any-return]


class Capture(Shadow):
    """The model goes on with the replacement's results, since a site may fail only on what another has made."""

    follows_replacement, screens, slack = True, False, 1.0
    is_in_script = False
    path: Path
    wanted: Status

    def _judge(self, call: Call, row: SiteRow) -> Verdict:
        self.reporter.phase("reference")  # saving the call takes time, which is not the kernel's
        self.report(row)
        if may_die := self.wanted not in _WRONG:
            row["kept"] = self._keep(call, row["change"])
        verdict = super()._judge(call, row)
        self.report(row | {"kept": None})  # it is no longer running
        if verdict.status != self.wanted and (verdict.status, self.wanted) != _WRONG:
            return Verdict(Status.PASS)
        if verdict.signature == SIDE_EFFECT and self._first_bad:
            return Verdict(Status.PASS)
        if not may_die:
            row["kept"] = self._keep(call, row["change"])
        self.report(with_outcome(row, verdict), key="captured")
        self._first_bad = replace(verdict, detail=f"at {row['change']}: {verdict.detail}")
        if verdict.signature == SIDE_EFFECT:
            return Verdict(Status.PASS)  # it will do, unless a call with wrong values follows
        raise StopRun

    def _keep(self, call: Call, change_id: str) -> SavedCall | None:
        tensors = call.tensors
        if call.picks or sum(tensor.nbytes for tensor in tensors.values()) > _MOST_BYTES:
            return None
        args, kwargs = map_tensors(lambda x: exact_copy(x).requires_grad_(x.requires_grad), (call.args, call.kwargs))
        try:
            with self.lifted():
                unshared = read_by_one_side(call, may_run=self.wanted in _WRONG)
                captured = Captured(
                    change_id, replace(call, args=args, kwargs=kwargs), [] if unshared else axes_of(call)
                )
                # A script's own modules go by value: importing them would make their swaps again.
                for module in list(sys.modules.values()) if self.is_in_script else ():
                    if (
                        is_user_file(getattr(module, "__dict__", {}).get("__file__") or "<none>")
                        and module.__name__ in sys.modules
                    ):
                        cloudpickle.register_pickle_by_value(module)
                draft = self.path.with_suffix(f".{os.getpid()}")  # each rank has its own
                torch.save(captured, draft, pickle_module=cloudpickle, pickle_protocol=5)
                draft.replace(self.path)
        except Exception as error:
            print(f"kbisect: this call cannot be saved: {error!r}")
            return None
        inputs = [tensor for name, tensor in tensors.items() if name.startswith("input")]
        return {
            "axes": [(axis.name, axis.size) for axis in captured.axes],
            "layout": next(filter(None, map(layout_in_words, inputs)), ""),
            "unshared": unshared,
            "has_indices": not unshared and any(tensor.dtype in (torch.int32, torch.int64) for tensor in inputs),
            "has_values": not unshared and any(tensor.is_floating_point() for tensor in inputs),
            "has_parameters": call.module is not None and any(True for _ in call.module.parameters()),
            "elements": sum(math.prod(tensor.shape) for tensor in inputs),
        }
