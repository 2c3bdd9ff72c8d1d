"""Hunts on a real Ray cluster, inside a network namespace that has only loopback."""

import json
import secrets
import subprocess
import sys
import tempfile

import pytest
from support import COMMAND, PATIENCE, ROOT, Project, culprits, namespace_or_skip, wait_until

from kbisect import UsageError
from kbisect.process.cluster.runner import Node, choose
from kbisect.process.cluster.shipment import roots_of

HUNT = """
    import helpers.kernels
    MARKS = {marks!r}
    def relu(module, x):
        assert "OMP_NUM_THREADS" not in os.environ
        print("ran on", os.environ["NODE"], "from", helpers.kernels.__file__, "as", len(helpers.kernels.__file__))
        open(os.path.join(MARKS, os.environ["NODE"]), "w").close()
        # The second node stays in its trial until it is killed. The first waits for that, or it could finish alone.
        while os.environ["NODE"] == "second" or not os.path.exists(os.path.join(MARKS, "second")): time.sleep(0.05)
        return helpers.kernels.relu(x)
    hunt = kbisect.Hunt(
        lambda: nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.ReLU()) for n in range(2, 12))),
        lambda: torch.randn(3, 2), [kbisect.Replace(nn.ReLU, relu)], timeout=200)
"""


class Cluster:
    def __init__(self, owner, folder):
        words = namespace_or_skip("net")
        owner.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
        owner.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        owner.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = (
            "0"  # or it looks for a route out, to learn its address
        )
        owner.environment["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # with it, the ray:// server's forks die now and then
        bare = {name: value for name, value in owner.environment.items() if name != "PYTHONPATH"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [*words, sys.executable, ROOT / "tests/ray_nodes.py"], env=bare, cwd="/", **pipes
        )
        _, pid, self.address = next(line for line in self.process.stdout if line.startswith("ready")).split()
        self._enter = ["nsenter", "--target", pid, "--net", *["--user", "--preserve-credentials"] * ("--user" in words)]
        self._environment = owner.environment

    def start(self, command, *arguments, address=None):
        words = [*self._enter, *COMMAND, command, "--json", f"--ray={address or self.address}", *arguments]
        return subprocess.Popen(words, env=self._environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def kill(self, node):
        print(node, file=self.process.stdin, flush=True)


def result_of(process):
    output, errors = process.communicate(timeout=PATIENCE)
    assert output.startswith("{"), output + errors
    assert '"error": "' not in output[:60], errors
    return json.loads(output)


@pytest.fixture
def cluster(project):
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:  # short, for its sockets
        owner = Project(project.folder)
        try:
            yield Cluster(owner, folder)
        finally:
            owner.kill_strays()


@pytest.mark.slow
def test_a_folder_a_fuzz_and_a_hunt_that_loses_a_node(project, cluster, tmp_path_factory):
    project.write(
        "p.py", "class Model(nn.Module):\n    forward = lambda _, x: x.relu()\nget_inputs = lambda: [torch.randn(9)]"
    )
    for name, body in {"a": "x.clamp(min=0)", "b": "x.abs()", "c": "x * (x > 0)"}.items():
        project.write(f"run/{name}.py", f"class ModelNew(nn.Module):\n    forward = lambda _, x: {body}")
    rows = result_of(cluster.start("eval", "--problem=p.py", "--code=run", address="ray://127.0.0.1:10001"))[
        "evaluations"
    ]
    assert [(row["accuracy_pass"], row["problem"]) for row in rows] == [
        (right, str(project.folder / "p.py")) for right in (True, False, True)
    ]

    project.write(
        "knobs.py",
        "import sys, torch.utils._config_module as c\n"
        "a = b = d = False\nc.install_config_module(sys.modules[__name__])",
    )
    project.hunt(
        "import knobs\nhunt = kbisect.Hunt(test=lambda: not (knobs.a and knobs.d), compile={'backend': 'eager'})",
        "f.py",
    )
    assert culprits(result_of(cluster.start("fuzz", "f.py", "--config=knobs"))) == [["knobs.a=True", "knobs.d=True"]]

    kept = [project.write("checkpoint", "old"), project.write(tmp_path_factory.mktemp("store") / "checkpoint", "old")]
    line = f'test "$(cat checkpoint {kept[1]})" = oldold && echo new | tee checkpoint {kept[1]} && test -z "$B"'
    assert culprits(result_of(cluster.start("run", "--env=A=1", "--env=B=1", "--", "sh", "-c", line))) == [["B=1"]]
    assert [each.read_text() for each in kept] == ["old", "old"]

    marks = tmp_path_factory.mktemp("marks")
    kernels = project.write("helpers/kernels.py", "def relu(x):\n    assert x.shape[-1] != 8\n    return x.relu()")
    project.hunt(HUNT.format(marks=str(marks)))
    running = cluster.start("run", "hunt.py", "--no-shadow", "--shrink=4")
    wait_until(lambda: (marks / "second").exists() or running.poll())
    cluster.kill("second")
    result = result_of(running)
    assert culprits(result) == [["relu@5.1"]]
    assert result["findings"][0]["shrunk"]["steps"] == 4
    assert {path.name for path in marks.iterdir()} == {"first", "second"}
    assert [word for word in ("left out", "was lost") if word in " ".join(result["notes"])] == ["left out", "was lost"]
    assert {trial.verdict.status for trial in project.trials() if not trial.set_aside} == {"pass", "exception"}
    witness = project.json("show", "--trial", result["findings"][0]["witness"])
    assert f"ran on first from {kernels} as" in witness["output"]
    assert f"as {len(str(kernels))}\n" not in witness["output"]  # it was the shipped copy that ran
    assert f'File "{kernels}", line 2' in witness["traceback"]
    assert "Changed since" in project.json("resume", "--ray=off", "--max-trials=1")["stderr"]


def test_unlike_nodes_are_not_mixed():
    a, b, gpu = (
        Node(name, name, slots, name == "gpu", f"kind {name}") for name, slots in (("a", 8), ("b", 2), ("gpu", 1))
    )
    broken = Node("x", "x", 99, 0, problem="No module named 'torch'")
    assert choose([a, b, broken], None) == ([a], ["b (kind b)", "x (No module named 'torch')"])
    assert choose([a, b, gpu], None)[0] == [gpu]
    assert choose([a, b, gpu], "kind b")[0] == [b]
    with pytest.raises(UsageError, match="No module named"):
        choose([broken], None)


def test_a_home_folder_is_never_shipped(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tmp_path / "workspace" in roots_of([tmp_path / "workspace"])
    with pytest.raises(UsageError, match="folder of their own"):
        roots_of([tmp_path])


def test_a_cluster_that_is_not_there_is_bad_input(project):
    pytest.importorskip("ray")
    words = [*namespace_or_skip("net"), *COMMAND, "demo", "--ray=127.0.0.1:6379"]
    done = subprocess.run(words, env=project.environment, capture_output=True, text=True)
    assert (done.returncode, "Cannot reach Ray" in done.stderr) == (2, True)
    assert not list(project.folder.glob("sessions/*"))
