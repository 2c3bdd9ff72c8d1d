"""An exception as a verdict."""

import os
import traceback

from kbisect.hunt.frames import format_frames, frames_at
from kbisect.hunt.signature import gist, scrub
from kbisect.hunt.trial import Frame, Status, Verdict

_LONGEST_TEXT = 100_000
_LONGEST_DETAIL = 500
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "triton.compiler", "triton.runtime.errors")
_COMPILER_FILES = ("/torch/_dynamo/convert_frame.py", "/torch/utils/cpp_extension.py", "/triton/compiler/")
_MEMORY_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
_DEVICE_WORDS = ("CUDA error", "HIP error", "Triton Error [CUDA]", "CUDA_ERROR_", "CUBLAS_STATUS_", "CUDNN_STATUS_")


def verdict_of(error: BaseException) -> Verdict:
    chain = _chain(error)
    innermost = chain[-1]
    places = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for link in chain
        for frame, line in traceback.walk_tb(link.__traceback__)
    ]
    frames = frames_at(dict.fromkeys(places))
    name, message = type(innermost).__name__, _message(innermost)
    status = _status(chain, message, frames)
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
    detail = f"{name}: {gist(message)}".removesuffix(": ")[:_LONGEST_DETAIL]
    text = format_frames(frames, f"{name}: {_shortened(message)}".removesuffix(": "))
    if error is not innermost:
        text += f"\n\nRaised as {type(error).__name__}: {gist(_message(error))[:_LONGEST_DETAIL]}"
    return Verdict(status, detail, signature, family, traceback=text, frames=frames)


def _chain(error: BaseException) -> list[BaseException]:
    """From what was raised down to what caused it."""
    chain = [error]
    while True:
        cause = getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__
        if not isinstance(cause, BaseException) or any(cause is link for link in chain):
            return chain
        # A failed build wraps the bare exit status of its tool, and is itself the one that holds the log.
        if type(cause).__name__ == "CalledProcessError":
            return chain
        chain.append(cause)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its message could not be printed>"


def _status(chain: list[BaseException], message: str, frames: list[Frame]) -> Status:
    if any(type(link).__name__ in ("OutOfMemoryError", "MemoryError") for link in chain):
        return Status.OUT_OF_MEMORY
    if isinstance(chain[-1], RuntimeError) and any(word in message[:500] for word in _MEMORY_WORDS):
        return Status.OUT_OF_MEMORY
    if any(type(link).__module__.startswith(_COMPILER_MODULES) for link in chain):
        return Status.COMPILE_ERROR
    compiling = any(part in frame.path for frame in frames for part in _COMPILER_FILES)
    return Status.COMPILE_ERROR if compiling else Status.EXCEPTION


def _place(frames: list[Frame]) -> str:
    """By the line's text, not its number, so that it survives an edit above it."""
    if not frames:
        return "an unknown place"
    frame = frames[-1]
    return scrub(f"{os.path.basename(frame.path)}:{frame.function} `{frame.source[:80]}`")


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[kbisect: {len(text) - _LONGEST_TEXT:,} characters cut here]\n{text[-half:]}"
