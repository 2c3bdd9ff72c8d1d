"""A trial under compute-sanitizer, which knows the kernel and the line that a device fault came from.

Run as a module, it is that trial, in a new interpreter.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from kbisect import wire
from kbisect.model.places import python_calling
from kbisect.model.plain import to_plain
from kbisect.model.trial import Status, Verdict
from kbisect.process.child.reporter import Reporter
from kbisect.workloads.loading import load_workload

_FAULT = re.compile(
    r"^=+ (?:Error: )?(?P<error>Invalid [^\n]*|Race reported between \w+ access|Misaligned[^\n]*|Barrier error[^\n]*)"
    r"(?:\n=+ +| )at (?:0x\w+ in )?(?P<kernel>[^\n]+?)(?:\+0x\w+)?(?: in (?P<file>[^\n]+?):(?P<line>\d+))?$",
    re.MULTILINE,
)


def find_sanitizer() -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    return shutil.which(
        "compute-sanitizer", path=os.pathsep.join([os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes)])
    )


def first_fault(output: str) -> dict[str, Any] | None:
    found = _FAULT.search(output)
    return found and found.groupdict() | {"line": found["line"] and int(found["line"])}


def sanitize(job: wire.Message, reporter: Reporter) -> wire.Message:
    reporter.phase("run")
    if (tool := find_sanitizer()) is None:
        return _answer(Status.INVALID, "compute-sanitizer is not installed. It comes with the CUDA toolkit.")
    Path(job["folder"], "job").write_bytes(wire.pack(job | {"do": "trial"}))
    # Inside torch's own pool of memory, every address is a legal one.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "KBISECT_SANITIZING": "1"}
    for check in ("memcheck", "racecheck"):
        command = [tool, f"--tool={check}", "--print-limit=3", "--show-backtrace=no", "--report-api-errors=no"]
        command = command[: None if check == "memcheck" else -1] + python_calling(__name__, f"{job['folder']}/job")
        run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        print(output := run.stdout.decode(errors="replace"))
        if fault := first_fault(output):
            place = f" ({os.path.basename(fault['file'])}:{fault['line']})" if fault["file"] else ""
            return _answer(Status.CRASH, f"{fault['error']} in {fault['kernel']}{place}", fault | {"tool": check})
        if not re.search(r"SUMMARY: 0 ", output):
            said = re.search(r"^=+ (?:Error: )?(?!COMPUTE-SANITIZER)(\S.*)", output, re.MULTILINE)
            return _answer(Status.INVALID, f"compute-sanitizer could not tell: {said[1] if said else 'see its log'}")
    return _answer(Status.PASS, "compute-sanitizer saw no illegal access and no race in shared memory")


def _answer(status: Status, detail: str, report: wire.Message | None = None) -> wire.Message:
    return {"verdict": to_plain(Verdict(status, detail, report=report or {}))}


class _Silent(Reporter):
    def __init__(self) -> None:
        self.current_phase = "load"

    def send(self, kind: str, **fields: Any) -> bool:
        return True


def main() -> None:
    job = wire.unpack(Path(sys.argv[1]).read_bytes())
    workload = load_workload(job["spec"])
    if adapt := getattr(workload, "adapt", None):
        adapt(job)
    workload.trial(job, _Silent())
