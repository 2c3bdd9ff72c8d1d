"""A finding and its repro as Markdown, to paste into an issue."""

import os
import platform
import re
from typing import Any

import kbisect
from kbisect.export.finding_wording import finding_facts, finding_title, location_lines
from kbisect.export.repro import Repro
from kbisect.export.text import one_line, printable
from kbisect.model.location import Location
from kbisect.model.result import Finding
from kbisect.session.session import Session

_LAST_LINES = 40


def bug_report(session: Session, finding: Finding, repro: Repro, location: Location | None) -> str:
    is_its_own = location and (finding.kind != "culprit" or set(location["changes"]) == set(finding.changes))
    location = location if is_its_own else None
    code = repro.text.partition("\n\n")[2]
    attached = (
        f" Attach {_inline(repro.tensors.name)}, and save this as {_inline(repro.path.name)}." if repro.tensors else ""
    )
    parts = [
        f"# {_title(finding, location)}",
        "\n".join(f"- {_inline(change)}" for change in finding.changes),
        _block("\n".join([*finding_facts(finding), *finding.lines]), "text"),
        *(_located(location) if location else []),
        "## To reproduce",
        f"It needs {repro.needs}.{attached}",
        _block(code, "python"),
        "Its output:" if repro.fails else "It did not show the failure when this report was written:",
        _block("\n".join(repro.output.splitlines()[-_LAST_LINES:]), "text"),
        "## Versions",
        _block(versions(session), "text"),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def versions(session: Session) -> str:
    state = session.state
    known = {
        "Python": state.fingerprint.get("interpreter", {}).get("version")
        or state.fingerprint.get("settings", {}).get("Python", ""),
        "system": f"{platform.system()} {platform.machine()}",
        "device": state.traits.get("device", ""),
        **dict(sorted(state.fingerprint.get("packages", {}).items(), key=lambda each: (each[0] != "torch", each))),
        "kbisect": kbisect.__version__,
    }
    return "\n".join(f"{name} {version}" for name, version in known.items() if version)


def _title(finding: Finding, location: Location | None) -> str:
    if not (location and location["name"]):
        return finding_title(finding)
    return f"torch.compile: {finding.status.words} from {_inline(location['name'])} ({location['kind']})"


def _located(location: Location) -> list[str]:
    def without_folder(named: Any) -> Any:
        source = named["source"]
        return named | {"source": source and source | {"file": os.path.basename(source["file"])}}

    location = without_folder(location) | {"with": list(map(without_folder, location["with"])), "proof": []}
    parts = ["## Where in the compiler", _block("\n".join(location_lines(location)), "text")]
    if lines := location["workaround"]:
        parts += [
            "## Workaround",
            "Before `torch.compile` runs:",
            _block("\n".join(["import torch", *lines]), "python"),
        ]
    return parts


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _inline(text: str) -> str:
    fence, space = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{space}{one_line(text)}{space}{fence}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{printable(text).strip()}\n{_fence(text, 3)}"
