"""Migration from format 1 to 2. A journal is never rewritten, so its old records are migrated on each reading."""

import json
from typing import Any

from kbisect.model.trial import COMPILATION_LOST, SPREAD_UNKNOWN

Record = dict[str, Any]

_INSTRUMENTED = ("shadow", "capture", "sanitize", "speed")


def migrate_state(state: Record) -> Record:
    """Hands format 1's one dict of options to the workload and the analyses too. Each takes only its own."""
    options, source = state["options"], state["source"]
    if source["kind"] in ("file", "demo"):
        options = options | {"dtype": None}  # it had no effect on the trials that were run
    return state | {"source": options | source, "analyses": options, "options": options}


def migrate_record(record: Record) -> Record:
    if record["type"] == "step":
        return _step_as_trial(record)
    if record["type"] != "trial" or "instrumented" in record:
        return record
    # The policy was applied before a trial was recorded. Each of its rulings replaced a pass.
    verdict = record["verdict"]
    if verdict.get("signature") == COMPILATION_LOST or ("values" in verdict and verdict["status"] == "wrong_result"):
        verdict = verdict | {"status": "pass", "detail": "", "signature": ""}
    return record | {
        "verdict": verdict,
        "set_aside": record.get("set_aside", "").replace(SPREAD_UNKNOWN, ""),
        "instrumented": record.get("variant", "").startswith(_INSTRUMENTED),
    }


def _step_as_trial(step: Record) -> Record:
    variant = f"step={step['call']} {json.dumps(step['variation'], sort_keys=True)}"
    verdict = step | {"report": step}
    return step | {
        "type": "trial",
        "number": 0,
        "on": b"",
        "variant": variant,
        "verdict": verdict,
        "instrumented": True,
    }
