"""Running a trial in a new interpreter under compute-sanitizer, and reading the sanitizer's report."""

import os
import re
import shutil
import subprocess

from kbisect import wire
from kbisect.model.trial import Report, Status, Verdict
from kbisect.process.jobs import RunTrial, Worker

_FAULT = re.compile(
    r"^=+ (?:(?i:Error|Warning): )?"
    r"(?P<error>Invalid [^\n]*|Race reported between \w+ access|Misaligned[^\n]*|Barrier error[^\n]*)"
    r"(?:\n=+ +| )at (?:0x\w+ in )?(?P<kernel>[^\n]+?)(?:\+0x\w+)?(?: in (?P<file>[^\n]+?):(?P<line>\d+))?$",
    re.MULTILINE,
)


def find_sanitizer() -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def first_fault(output: str) -> Report | None:
    found = _FAULT.search(output)
    return found and wire.convert(found.groupdict() | {"line": found["line"] and int(found["line"])}, Report)


def sanitize(worker: Worker) -> Verdict:
    worker.reporter.phase("run")
    if (tool := find_sanitizer()) is None:
        return Verdict(Status.INVALID, "compute-sanitizer is not installed. It comes with the CUDA toolkit.")
    # Inside torch's own pool of memory, every address is a legal one.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "KBISECT_SANITIZING": "1"}
    for check in ("memcheck", "racecheck"):
        options = ["--report-api-errors=no"] if check == "memcheck" else []
        command = [tool, f"--tool={check}", "--print-limit=3", "--show-backtrace=no", *options]
        command += worker.standalone(RunTrial())
        run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        print(output := run.stdout.decode(errors="replace"))
        if (verdict := verdict_on(output, run.returncode, check)).status != Status.PASS:
            break
    return verdict


def verdict_on(output: str, status: int, check: str) -> Verdict:
    if fault := first_fault(output):
        place = f" ({os.path.basename(fault['file'])}:{fault['line']})" if fault["file"] else ""
        return Verdict(Status.CRASH, f"{fault['error']} in {fault['kernel']}{place}", report=fault | {"tool": check})
    # The sanitizer reports 0 errors for a target that has died, however early, so that count is not enough.
    said = re.search(r"^=+ (?:Error: )?(?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(\S.*)", output, re.MULTILINE)
    if said or status or not re.search(r"SUMMARY: 0 ", output):
        why = said[1] if said else f"its target exited with status {status}" if status else "see its log"
        return Verdict(Status.INVALID, f"compute-sanitizer could not tell: {why}")
    return Verdict(Status.PASS, "compute-sanitizer saw no illegal access and no race in shared memory")
