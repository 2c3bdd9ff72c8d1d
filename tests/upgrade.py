"""Sessions of every workload, saved by a release finished and halfway, open whole and resume: `make upgrade`."""

import io
import json
import subprocess
import tarfile

import pytest
from support import ROOT, culprits
from test_contract import has_all_keys_of

from kbisect.hunts import current_result

RELEASES = {"8c3ceb4": 1, "c095e1d": 2}  # each with the format that it saves
FILES = {
    "hunt.py": (ROOT / "kbisect/demos/starter.py").read_text(),
    "curve.py": """
        import kbisect
        ON = set()
        toggles = [kbisect.Toggle(name, lambda name=name: ON.add(name)) for name in "abc"]
        hunt = kbisect.Hunt(test=lambda: [1.0, 0.5 + ("b" in ON)], changes=toggles)
    """,
    "train.py": """
        import torch._inductor.config as config
        config.freezing = config.memory_planning = True
        assert not config.freezing
    """,
    "knobs.py": """
        import sys, torch.utils._config_module as configs
        a = b = c = False
        configs.install_config_module(sys.modules[__name__])
    """,
    "fuzzed.py": """
        import kbisect, knobs
        hunt = kbisect.Hunt(test=lambda: not (knobs.a and knobs.c), compile={"backend": "eager"})
    """,
    "problem.py": "class Model(nn.Module):\n    forward = lambda _, x: x.relu()\nget_inputs = lambda: [torch.randn(9)]",
    **{
        f"run/{name}.py": f"class ModelNew(nn.Module):\n    forward = lambda _, x: x.{name}()"
        for name in ("abs", "neg", "sin")
    },
    "model.py": "from torch import nn\nNet = lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))",
    "workspace/kernel_matmul_1_optimized.py": "def kernel_fn(a, b): return a @ b * 2",
}
COMMANDS = {
    "demo": "demo",
    "hunt file": "run hunt.py --diagnose",
    "curve": "run curve.py",
    "script": "run -- python train.py",
    "fuzz": "fuzz fuzzed.py --config=knobs",
    "eval": "eval --problem=problem.py --code=run",
    "verify": "verify --model=model.py --class-name=Net --input-shape=3,4 --dtype=float32",
    "validate": "validate --compile-only gelu max mean",
}


def answer(result):
    rows = result["evaluations"] + result["validation"]
    return result["outcome"], culprits(result), [row.get("status", row.get("passed")) for row in rows]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", COMMANDS)
def test_a_released_session(project, tmp_path_factory, release, name):
    old = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", release, "kbisect"], cwd=ROOT)
    tarfile.TarFile(fileobj=io.BytesIO(archive)).extractall(old, filter="data")
    for path, text in FILES.items():
        project.write(path, text)
    command, *words = COMMANDS[name].split()
    saved = {}
    for session, limit in (("finished", []), ("halfway", ["--max-trials=2"])):
        project.run(command, f"--name={session}", *limit, *words, PYTHONPATH=str(old))
        saved[session] = json.loads(project.run("show", session, "--trials", "--json", PYTHONPATH=str(old)).stdout)
        assert project.session(session).state.format_version == RELEASES[release]
        shown = project.json("show", session, "--trials")
        assert has_all_keys_of(saved[session], shown)
        assert all(
            old.items() <= new.items() for old, new in zip(saved[session]["history"], shown["history"], strict=True)
        )
    finished = project.session("finished")
    finished.history.result = None  # from the trials themselves, not from the saved answer
    assert answer(current_result(finished).to_json()) == answer(saved["finished"])
    assert saved["halfway"]["outcome"] == "stopped"
    for session in saved:
        assert answer(project.json("resume", session, "--keep-results")) == answer(saved["finished"])
