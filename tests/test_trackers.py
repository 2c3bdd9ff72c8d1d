"""The real trackers and the Hub's real client, pointed at a server on loopback that notes what reaches it."""

import base64
import json
import shutil
import sys

import pytest
from support import ROOT, namespace_or_skip, variants, wait_until
from tracker_server import PORT

SERVER = f"http://127.0.0.1:{PORT}"
KEY = "0123456789" * 4
NEPTUNE = {"api_address": SERVER, "api_url": SERVER, "api_key": KEY}
SETTINGS = {
    "wandb": {"WANDB_BASE_URL": SERVER, "WANDB_API_KEY": KEY},
    "comet_ml": {"COMET_URL_OVERRIDE": f"{SERVER}/clientlib/", "COMET_API_KEY": KEY},
    "neptune": {"NEPTUNE_API_TOKEN": base64.b64encode(json.dumps(NEPTUNE).encode()).decode()},
    "swanlab": {"SWANLAB_API_HOST": SERVER, "SWANLAB_WEB_HOST": SERVER, "SWANLAB_API_KEY": KEY[:21]},
    "clearml": {"CLEARML_API_HOST": SERVER, "CLEARML_API_ACCESS_KEY": KEY, "CLEARML_API_SECRET_KEY": KEY},
    "mlflow": {"MLFLOW_TRACKING_URI": SERVER, "MLFLOW_RUN_ID": "0" * 32},
    "trackio": {"TRACKIO_SERVER_URL": SERVER, "TRACKIO_WEBHOOK_URL": SERVER, "TRACKIO_WRITE_TOKEN": KEY},
    "huggingface_hub": {"HF_TOKEN": KEY},
}


@pytest.fixture
def requests(project, tracker):
    """Returns what has reached the server, but for reads of the Hub, which a trial needs for its models."""
    notes = project.write("requests", "")
    project.launcher = [*namespace_or_skip("net"), sys.executable, ROOT / "tests/tracker_server.py", notes]
    project.environment = {name: value for name, value in project.environment.items() if "proxy" not in name.lower()}
    project.environment |= SETTINGS[tracker] | {"HF_ENDPOINT": SERVER}
    shutil.copy(ROOT / "tests/cases/tracked.py", project.folder)
    reads = ("GET", "HEAD", "POST /api/validate-yaml") if tracker == "huggingface_hub" else ()
    return lambda: [line for line in notes.read_text().splitlines() if not line.startswith(reads)]


@pytest.mark.slow
@pytest.mark.parametrize("tracker", variants(SETTINGS, in_ci=["wandb", "trackio"]))
def test_a_trial_sends_nothing_unless_uploads_are_allowed(project, tracker, requests):
    words = ["--env=A=1", "--only=A=1", "--repeat=1", "--max-trials=1", "--", "python", "tracked.py", tracker, SERVER]
    result = project.json("run", *words)
    assert (project.trials("tracked-1")[0].verdict.detail, requests()) == ("", [])
    assert any(f"nothing through {tracker}" in note for note in result["notes"])
    project.start("run", "--allow-uploads", *words)
    wait_until(requests)


@pytest.mark.slow
@pytest.mark.parametrize("tracker", variants(["wandb", "clearml"], in_ci=["wandb"]))
def test_a_script_that_fails_only_because_its_tracker_is_off_has_no_culprit(project, tracker, requests):
    result = project.json("run", "--env=FETCH=1", "--repeat=1", "--", "python", "tracked.py", tracker, SERVER)
    assert (result["outcome"], result["findings"], requests()) == ("inconclusive", [], [])
    assert tracker in result["reason"] and "--allow-uploads" in result["reason"]
