"""A finding and its repro as Markdown, to paste into an issue."""

import platform
import re

import kbisect
from kbisect.export import wording
from kbisect.export.repro import Repro
from kbisect.model.result import Finding
from kbisect.session.session import Session

_LAST_LINES = 40


def bug_report(session: Session, finding: Finding, repro: Repro) -> str:
    state = session.state
    code = repro.text.partition("\n\n")[2]
    attached = (
        f" Attach {_inline(repro.tensors.name)}, and save this as {_inline(repro.path.name)}." if repro.tensors else ""
    )
    versions = {
        "Python": state.fingerprint.get("interpreter", {}).get("version")
        or state.fingerprint.get("settings", {}).get("Python", ""),
        "system": f"{platform.system()} {platform.machine()}",
        "device": state.traits.get("device", ""),
        **dict(sorted(state.fingerprint.get("packages", {}).items(), key=lambda each: (each[0] != "torch", each))),
        "kbisect": kbisect.__version__,
    }
    parts = [
        f"# {wording.finding_title(finding)}",
        "\n".join(f"- {_inline(change)}" for change in finding.changes),
        _block("\n".join([*wording.finding_facts(finding), *finding.lines]), "text"),
        "## To reproduce",
        f"It needs {repro.needs}.{attached}",
        _block(code, "python"),
        "Its output:" if repro.fails else "It did not show the failure when this report was written:",
        _block("\n".join(repro.output.splitlines()[-_LAST_LINES:]), "text"),
        "## Versions",
        _block("\n".join(f"{name} {version}" for name, version in versions.items() if version), "text"),
    ]
    return "\n\n".join(parts) + "\n"


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _inline(text: str) -> str:
    fence, space = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{space}{wording.one_line(text)}{space}{fence}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{wording.printable(text).strip()}\n{_fence(text, 3)}"
