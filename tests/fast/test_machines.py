"""What differs between machines and between other people's tools."""

import os
import re
import shlex

import pytest

from kbisect.model.failures import gist
from kbisect.process import gpus, headroom
from kbisect.process.child import orphans


def test_amd_cards_are_counted(tmp_path, monkeypatch):
    for node, gpu in enumerate((0, 4242, 4243, 4244)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/gpu_id").write_text(f"{gpu}\n")
    monkeypatch.setattr(gpus, "AMD_NODES", tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    assert gpus.visible_gpus() == ["0", "1", "2"]
    os.environ["ROCR_VISIBLE_DEVICES"] = "1,2"
    assert gpus.visible_gpus() == ["0", "1"]
    os.environ["HIP_VISIBLE_DEVICES"] = "1"
    assert (gpus.visible_gpus(), gpus.gpus_variable()) == (["1"], "HIP_VISIBLE_DEVICES")


def test_children_are_found_without_waitid(monkeypatch):
    before = orphans.child_ids()
    monkeypatch.delattr(os, "waitid")
    assert orphans.child_ids() == before


def test_tritons_message_follows_its_caret():
    message = "at 17:8:\n    x = tl.load(p)\n    y = tl.tanh(x)\n        ^\nAttributeError('no tanh')"
    assert gist(message) == "at 17:8: AttributeError('no tanh')"


def test_a_hint_can_be_pasted(scripted):
    scripted.hunt("changes = toggles(4)\ndef trial(on): return 't1' not in on")
    reason = scripted.json("run", "hunt.py", "--name", "my $hunt", "--max-trials=1")["reason"]
    assert scripted.json(*shlex.split(re.search("`kbisect (.*)`", reason)[1]))["outcome"] == "found"


def test_a_missing_option_is_said_to_be_missing(scripted):
    """Typer before 0.18 lets it through, with Click 8.3 or newer."""
    for words in (["eval"], ["mark", "a"]):
        done = scripted.run(*words)
        assert (done.returncode, "Missing" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("facts", "trials"),
    [
        ({}, 4),
        ({"busy": 5}, 3),
        ({"busy": 12}, 1),
        ({"seconds": 1}, 1),
        ({"memory": 20}, 2),
        ({"disk": 40}, 1),
        ({"gpus": True}, 1),
        ({"files": {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}}, 2),
        ({"files": {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}}, 4),
        ({"files": {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}}, 1),
        ({"files": {"job/memory.max": "10", "job/memory.current": "4"}}, 3),
    ],
)
def test_there_is_room_for_as_many_trials_as_the_scarcest_resource_allows(tmp_path, monkeypatch, facts, trials):
    facts = {"seconds": 10, "busy": 1, "memory": 1, "disk": 0, "gpus": False, "files": {}} | facts
    for name, text in {"own": "1:cpu:/docker/a\n0::/job/step\n", **facts["files"]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(headroom, "CGROUPS", tmp_path)
    monkeypatch.setattr(headroom, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(headroom, "_cores", lambda: set(range(16)))
    monkeypatch.setattr(headroom, "_has_gpus", lambda: facts["gpus"])
    peak = headroom.Usage(0, 100 - facts["memory"], 100 - facts["disk"])
    end = headroom.Usage((16 - facts["busy"]) * facts["seconds"], 100, 100)
    (room := headroom.Headroom()).note(facts["seconds"], headroom.Usage(0, 100, 100), [peak, end])
    assert room.trials == trials
