"""An exception as a verdict."""

import os
from typing import Any

from kbisect.model.frames import format_frames, frames_at
from kbisect.model.places import is_generated
from kbisect.model.signature import gist, scrub
from kbisect.model.trial import Frame, Status, Verdict

Chain = list[dict[str, Any]]  # see kbisect.instrument.errors

_LONGEST_DETAIL = 500
_COMPILER_MODULES = (
    "torch._dynamo",
    "torch._inductor",
    "triton.compiler",
    "triton.runtime.errors",
    "kbisect.workloads.cuda.compiler",
)
_COMPILER_FILES = ("/torch/_dynamo/convert_frame.py", "/torch/utils/cpp_extension.py", "/triton/compiler/")
_MEMORY_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
_DEVICE_WORDS = ("CUDA error", "HIP error", "Triton Error [CUDA]", "CUDA_ERROR_", "CUBLAS_STATUS_", "CUDNN_STATUS_")


def verdict_of(chain: Chain, with_own_frames: bool = False) -> Verdict:
    places = dict.fromkeys((path, line, function) for link in chain for path, line, function in link["places"])
    frames = frames_at(places, with_own_frames)
    name, message = chain[-1]["name"], chain[-1]["message"]
    status = _status(chain, frames)
    if any(word in message for word in _DEVICE_WORDS) and status == Status.EXCEPTION:
        # A device reports a fault at whichever later call happens to ask, so the frame and the wording say nothing.
        illegal = "illegal" in message.lower() or "EXECUTION_FAILED" in message
        family = f"{status}: device fault"
        signature = f"{family}: {'illegal access' if illegal else scrub(gist(message))}"
    elif status == Status.OUT_OF_MEMORY:
        family = signature = status.value
    else:
        family = f"{status}: {name} in {_place(frames)}"
        signature = f"{family}: {scrub(gist(message))}"
    bare = f"{name} at `{frames[-1].source}` in {frames[-1].function}" if frames and frames[-1].source else name
    detail = (f"{name}: {gist(message)}" if gist(message) else bare)[:_LONGEST_DETAIL]
    text = format_frames(frames, f"{name}: {message}".removesuffix(": "))
    if chain[1:]:
        text += f"\n\nRaised as {chain[0]['name']}: {gist(chain[0]['message'])[:_LONGEST_DETAIL]}"
    return Verdict(status, detail, signature, family, traceback=text, frames=frames)


def own_fault(chain: Chain) -> str:
    """Words an exception that kbisect's own code raised, with the frames that show where."""
    verdict = verdict_of(chain, with_own_frames=True)
    return f"{verdict.traceback}\nThis is a fault in kbisect, and no fault of the workload: {verdict.detail}."


def without_tracker(package: str, failure: Verdict) -> Verdict:
    """Returns the verdict on a run that failed in a tracker which kbisect had switched off."""
    detail = (
        f"it failed in {package}, which kbisect switches off so that no trial creates anything on its server "
        f"({failure.detail}). Give the script what it fetches from there as a local file, or give --allow-uploads"
    )
    return Verdict(Status.INVALID, detail, "invalid: tracker off", traceback=failure.traceback, frames=failure.frames)


def _status(chain: Chain, frames: list[Frame]) -> Status:
    if any(link["name"] in ("OutOfMemoryError", "MemoryError") for link in chain):
        return Status.OUT_OF_MEMORY
    if chain[-1]["name"] == "RuntimeError" and any(word in chain[-1]["message"][:500] for word in _MEMORY_WORDS):
        return Status.OUT_OF_MEMORY
    if any(link["module"].startswith(_COMPILER_MODULES) for link in chain):
        return Status.COMPILE_ERROR
    compiling = any(part in frame.path for frame in frames for part in _COMPILER_FILES)
    return Status.COMPILE_ERROR if compiling else Status.EXCEPTION


def _place(frames: list[Frame]) -> str:
    """By the line's text, not its number, so that it survives an edit above it."""
    if not frames:
        return "an unknown place"
    frame = frames[-1]
    if is_generated(frame.path):
        return "generated code"
    return scrub(f"{os.path.basename(frame.path)}:{frame.function} `{frame.source[:80]}`")
