"""Files as Windows editors save them, in folders as people name them."""

import json

from support import culprits

from kbisect.changes.flags import flags_of
from kbisect.model.assignments import read_flags
from kbisect.workloads.autokernel.workspace import entries_of

FOLDER = "mes données 模型"


def save(project, name, text):
    path = project.write(f"{FOLDER}/{name}", text)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    return path


def test_a_hunt_and_its_flags(project):
    save(project, "settings.py", "broken = False\n")
    flags = save(project, "mes réglages.toml", "[settings]\nbroken = true\n")
    hunt = save(
        project,
        "ma chasse é.py",
        """
        import torch, kbisect, settings
        def kernel(module, x):
            assert not settings.broken, "cassé"
            return x.relu()
        model = lambda: torch.nn.Sequential(torch.nn.ReLU())
        hunt = kbisect.Hunt(model, lambda: torch.ones(1), [kbisect.Replace("0", kernel)])
        """,
    )
    result = project.json("run", hunt, "--flags-from", flags, "--sessions", f"{FOLDER}/séances")
    assert culprits(result) == [["kernel@0", "settings.broken=True"]]
    shown = project.json("show", "--sessions", f"{FOLDER}/séances", "--trial", result["findings"][0]["witness"])
    assert f'File "{hunt}", line 4, in kernel\n    assert not settings.broken, "cassé"' in shown["traceback"]
    made = project.json("repro", "--sessions", f"{FOLDER}/séances", "-o", f"{FOLDER}/le bogue.py")
    assert made["needs"] == "torch and the kernel's own file"
    assert "cassé" in project.run_alone(made["path"]).stderr


def test_a_problem_and_its_solution(project):
    model = "class Model{}(nn.Module):\n    def forward(self, x): return x{}\n"
    problem = save(
        project, "le problème.py", model.format("", ".relu()") + "def get_inputs(): return [torch.randn(9)]\n"
    )
    code = save(project, "la solution é.py", model.format("New", ".clamp(min=0)"))
    assert project.json("eval", "--problem", problem, "--code", code)["accuracy_pass"]


def test_a_workspace(project):
    model = save(project, "le modèle.py", "import torch\nNet = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4))\n")
    save(project, "espace de travail/produit é_optimized.py", "def kernel_fn(a, b):\n    return a @ b.T\n")
    listed = {"kernels": [{"rank": 1, "op_type": "matmul", "file": "workspace\\produit é.py", "speedup": None}]}
    state = save(
        project, "espace de travail/orchestration_state.json", json.dumps(listed, indent=1, ensure_ascii=False)
    )
    options = ["--class-name=Net", "--input-shape=3,4", "--dtype=float32", "--shrink=0"]
    assert culprits(project.json("verify", "--workspace", state.parent, "--model", model, *options)) == [["matmul_1@0"]]


def test_numbers_as_exports_write_them(tmp_path):
    (tmp_path / "flags.json").write_text('{"max_fusion_size": "32", "cpp.min_chunk_size": 8.0}')
    assert [repr(flag.value) for each in read_flags(tmp_path / "flags.json") for flag in flags_of(each)] == ["32", "8"]
    (tmp_path / "kernel_matmul_1_optimized.py").touch()
    (tmp_path / "orchestration_state.json").write_text('{"kernels": [{"rank": 1.0, "type": "MatMul", "speedup": NaN}]}')
    assert [entry.name for entry in entries_of(tmp_path)] == ["matmul_1"]
