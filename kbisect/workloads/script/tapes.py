"""Giving each process of a command the tape that its counterpart in the reference recorded."""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import torch

_WORDS = "words"  # a file in a tape's folder, with the arguments of the process that recorded it


def claim_tape(reference: Path, trial: Path, is_recording: bool) -> str:
    """Returns the name of this process's tape, which no other process of this trial gets.

    Processes of one script and rank go by their arguments, and where those are alike or new, by the order in which
    they begin.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_distributed else os.environ.get("RANK")
    script = os.path.basename(getattr(sys.modules["__main__"], "__file__", "python"))
    stem, words = f"{script}-{multiprocessing.current_process().name if rank is None else rank}", ascii(sys.argv[1:])

    def name(number: int) -> str:
        return f"{stem}#{number}" if number > 1 else stem

    recorded = itertools.takewhile(lambda each: (reference / each / _WORDS).exists(), map(name, itertools.count(1)))
    alike = [] if is_recording else [each for each in recorded if (reference / each / _WORDS).read_text() == words]
    for each in itertools.chain(alike, map(name, itertools.count(1))):
        try:
            (trial / f"claimed-{each}").touch(exist_ok=False)
        except FileExistsError:
            continue
        if is_recording:
            (reference / each).mkdir(parents=True, exist_ok=True)
            (reference / each / _WORDS).write_text(words)
        return each
    raise AssertionError
