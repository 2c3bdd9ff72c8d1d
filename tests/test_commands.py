"""An unmodified command as the workload."""

import re
import sys
import venv

import pytest
from support import culprits, variants, wait_until

PYTHON = ["--", sys.executable, "train.py"]
INDUCTOR = "torch._inductor.config."


def test_arguments_and_variables_with_a_scratch_folder_for_each_trial(project):
    project.write(
        "train.py",
        """
        import os, sys
        out = sys.argv[1]
        assert out == os.environ["KBISECT_TRIAL_DIR"] and not os.listdir(out)
        open(os.path.join(out, "checkpoint"), "w").close()
        def step(): raise ValueError("boom")
        if sys.argv[-2:] == ["--lr", "9"] and os.environ.get("FAST") == "a b": step()
        """,
    )
    changes = ["--arg=--amp", "--arg=--lr 9", "--env", "FAST=a b", "--env", "OTHER=1"]
    result = project.json("run", *changes, *PYTHON, "{trial_dir}")
    assert (culprits(result), result["notes"]) == ([["--lr 9", "FAST=a b"]], [])
    assert result["findings"][0]["detail"] == "ValueError: boom"
    assert "in step" in project.trials("train-1")[1].verdict.traceback
    assert project.json("repro")["reproduces"]
    (project.folder / "train.py").write_text("")
    assert project.json("resume")["outcome"] == "no_failure"


def test_exit_125_crashes_and_hangs(project):
    project.write(
        "train.py",
        """
        import ctypes, sys, time
        def segfault(): ctypes.string_at(0)
        def hang(): time.sleep(1000)
        if "skip" in sys.argv: sys.exit(125)
        if "segfault" in sys.argv: segfault()
        if "hang" in sys.argv: hang()
        if "leave" in sys.argv: sys.exit(3)
        """,
    )
    result = project.json(
        "run", *(f"--arg={word}" for word in ("skip", "segfault", "hang", "leave")), "--timeout", 2, *PYTHON
    )
    details = {finding["changes"][0]: (finding["status"], finding["detail"]) for finding in result["findings"]}
    assert details == {
        "segfault": ("crash", "SIGSEGV (Segmentation fault), in segfault (train.py:3)"),
        "hang": ("timeout", "still in run after 2 s, in hang (train.py:4)"),
        "leave": ("exception", "the command exited with status 3"),
    }
    assert "skip could not be judged" in result["reason"]


def test_fail_regex_narrows_the_failure(project):
    project.write("run.sh", 'case "$*" in *b*) echo "disk full"; exit 1;; *c*) echo "loss is nan"; exit 1;; esac')
    result = project.json("run", "--arg=a", "--arg=b", "--arg=c", "--fail-regex", "is nan", "--", "sh", "run.sh")
    assert (culprits(result), result["findings"][0]["detail"]) == ([["c"]], "loss is nan")


def test_a_metric_is_judged_against_the_baseline(project):
    project.write(
        "train.py",
        """
        import sys
        for step in range(1, 5):
            print("loss:", 1 / step + 1e-7 * ("a" in sys.argv) + 0.1 * (step > 3) * ("b" in sys.argv))
        """,
    )
    result = project.json("run", "--arg=a", "--arg=b", "--metric", r"loss: (\S+)", *PYTHON)
    assert culprits(result) == [["b"]]
    assert result["findings"][0]["detail"].startswith("step 3 is 0.35")


def test_flags_reach_child_processes_and_hold_against_the_script(project):
    project.write("settings.py", "tile = 1")
    project.write(
        "train.py",
        """
        import subprocess, sys
        if not sys.argv[1:]: sys.exit(subprocess.call([sys.executable, __file__, "child"]))
        import settings, torch._inductor.config as config
        settings.tile, config.freezing, config.triton.cudagraphs = 2, False, False
        config.post_grad_fusion_options = {"own": {}}
        with config.patch(freezing=False):
            print(settings.tile, config.freezing, config.triton.cudagraphs, sorted(config.post_grad_fusion_options))
        """,
    )
    project.write(
        "flags.toml", "[inductor]\nfreezing = true\ntriton.cudagraphs = 1\npost_grad_fusion_options = {a = {}, b = {}}"
    )
    only = [
        "settings.tile=8",
        f"{INDUCTOR}freezing=True",
        "inductor.triton.cudagraphs=true",
        f"{INDUCTOR}post_grad_fusion_options['b']={{}}",
    ]
    assert (
        project.json(
            "run", "--flags-from", "flags.toml", "--flag", "settings.tile=8", "--no-compare", "--only", *only, *PYTHON
        )["exit"]
        == 0
    )
    assert project.json("show", "--trial", 1)["output"] == "8 True True ['b', 'own']\n"


@pytest.mark.slow
def test_discovers_each_way_to_set_a_flag_and_can_turn_each_off(project):
    project.write(
        "train.py",
        """
        import os
        os.environ["TORCHINDUCTOR_MEMORY_PLANNING"] = "1"
        import torch, torch._inductor.config as config, torch._dynamo.config, torch._functorch.config
        config.triton.cudagraphs = True
        config.dce = config.dce
        torch._dynamo.config.recompile_limit = 3
        torch._functorch.config.cse = False
        config.post_grad_fusion_options["mine"] = {}
        options = torch._TorchCompileInductorWrapper(None, {"epilogue_fusion": False}, None).config
        with config.patch({"max_fusion_size": 7}):
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
            print(config.memory_planning, config.freezing, config.triton.cudagraphs,
                  torch._dynamo.config.recompile_limit, torch._functorch.config.cse,
                  config.post_grad_fusion_options, options, config.max_fusion_size)
        """,
    )
    project.environment["TORCHINDUCTOR_FREEZING"] = "1"
    assert project.json("run", "--max-trials", 2, *PYTHON)["trials"] == 2
    discovery, baseline = (project.json("show", "--trial", number) for number in (1, 2))
    inductor = ["memory_planning=True", "freezing=True", "triton.cudagraphs=True", "epilogue_fusion=False"]
    inductor += ["max_fusion_size=7", "post_grad_fusion_options['mine']={}"]
    others = ["torch._dynamo.config.recompile_limit=3", "torch._functorch.config.cse=False"]
    assert sorted(discovery["changes"]) == sorted([INDUCTOR + each for each in inductor] + others)
    assert discovery["output"].endswith("True True True 3 False {'mine': {}} {'epilogue_fusion': False} 7\n")
    assert baseline["output"].endswith("False False False 8 True {} {} 64\n")
    assert baseline["compile"].items() >= {"compiles": 1, "graphs": 1, "breaks": 0}.items()
    assert baseline["compile"]["fallbacks"] == []


TWO_RANKS = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    print("port", os.environ["MASTER_PORT"])
    def shard(): raise IndexError("bad shard")
    if "fail" in sys.argv and dist.get_rank() == 1: shard()
    if "hang" in sys.argv:
        open(f"hanging{dist.get_rank()}", "w").close()
        time.sleep(1000)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
"""
TORCHRUN = [
    "--",
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "train.py",
]


def test_torchrun_blames_the_first_failing_rank_and_gives_each_trial_a_port(project):
    project.write("train.py", TWO_RANKS)
    project.run("run", "--arg=fail", "--max-trials", 2, *TORCHRUN, GLOO_SOCKET_IFNAME="lo")
    baseline, failing = (project.json("show", "--trial", number) for number in (1, 2))
    assert (baseline["status"], failing["detail"]) == ("pass", "IndexError: bad shard (rank 1)")
    ports = [set(re.findall(r"port \d+", trial["output"])) for trial in (baseline, failing)]
    assert ports[0] and ports[1] and ports[0].isdisjoint(ports[1])


def test_no_rank_is_left_behind(project):
    project.write("train.py", TWO_RANKS)
    project.environment["GLOO_SOCKET_IFNAME"] = "lo"
    process = project.start("run", "--arg=hang", "--only=hang", "--allow-writes=.", *TORCHRUN)
    wait_until(lambda: len(list(project.folder.glob("hanging*"))) == 2)
    process.kill()
    process.communicate()
    wait_until(lambda: not project.processes())


def test_gpus_per_trial(project):
    command = [
        "--gpus-per-trial",
        2,
        "--jobs",
        2,
        "--env=A=1",
        "--",
        "sh",
        "-c",
        "echo $CUDA_VISIBLE_DEVICES; sleep 0.2",
    ]
    project.run("run", *command, CUDA_VISIBLE_DEVICES="0,1,2,3")
    assert {log.read_text() for log in project.folder.glob("sessions/*/logs/0*.log")} - {""} == {"0,1\n", "2,3\n"}
    assert "1 GPUs are visible" in project.run("run", *command, CUDA_VISIBLE_DEVICES="0").stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "nonesuch"], "was not found"),
        (["--", sys.executable, "missing.py"], "does not exist"),
        (["python", "train.py"], "after --"),
        (["--flag", "inductor.frezing=1", "--", "true"], "Did you mean freezing"),
        (["--flag", "inductor.freezing=maybe", "--", "true"], "true or false"),
        (["--metric", "(", "--", "true"], "no regular expression"),
        (["--env=A=1", "--only", "B=1", "--", "true"], "no change 'B=1'"),
    ],
)
def test_bad_commands(project, arguments, words):
    done = project.run("run", *arguments)
    assert (done.returncode, words in done.stderr) == (2, True)
    assert not list(project.folder.glob("sessions/*"))


def test_versions_are_those_of_the_commands_own_interpreter(project):
    venv.create(project.folder / "other")
    site = next(project.folder.glob("other/lib/*/site-packages"))
    project.write(site / "numpy/__init__.py", "")
    project.write(site / "numpy-0.7.dist-info/METADATA", "Name: numpy\nVersion: 0.7")
    project.write(site / "numpy-0.7.dist-info/RECORD", "numpy/__init__.py,,")
    project.anew().run("run", "--arg=a", "--", "other/bin/python", "-c", "import numpy")
    assert list(project.session("python-1").history.fingerprints.values())[-1]["packages"] == {"numpy": "0.7"}


def test_a_flag_is_made_to_arrive_or_said_not_to_have(project):
    project.write("knobs.py", "fast = False")
    project.write("work.py", "import knobs\nassert not knobs.fast")
    flag = ["--flag", "knobs.fast=True", "--"]
    assert project.json("run", *flag, "env", "PYTHONPATH=.", "python", "work.py")["outcome"] == "found"
    lost = project.json("run", *flag, "python", "-E", "work.py")
    assert (lost["outcome"], "knobs.fast=True never arrived" in lost["reason"]) == ("inconclusive", True)


@pytest.mark.parametrize("given", variants([[], ["--flag=dynamo.assume_static_by_default=true"]], in_ci=[[]]))
@pytest.mark.slow
def test_a_flag_under_an_alias_is_discovered_and_held(project, given):
    script = """
        import torch
        torch.compiler.config.assume_static_by_default = False
        assert torch._dynamo.config.assume_static_by_default
    """
    result = project.json("run", "--repeat=1", *given, "--", "python", project.write("run.py", script))
    name = (
        "torch._dynamo.config.assume_static_by_default=True"
        if given
        else "torch.compiler.config.assume_static_by_default=False"
    )
    assert [(each["kind"], each["changes"]) for each in result["findings"]] == [
        ("cure" if given else "culprit", [name])
    ]


def test_a_number_in_quotes_is_a_number_even_where_the_default_is_none(project):
    project.write("flags.json", '{"cpp.simdlen": "1", "max_fusion_size": "8", "cpp.inject_relu_bug_TESTING_ONLY": "1"}')
    project.hunt("hunt = kbisect.Hunt(test=lambda: False, changes=toggles(1))")
    project.run("run", "hunt.py", "--flags-from=flags.json", "--max-trials=1")
    assert [change.value for change in project.session().state.changes[1:]] == ["1", "8", "'1'"]


@pytest.mark.slow
def test_a_script_that_only_compiles_is_forked_and_still_draws_its_own_numbers(project):
    script = """
        import torch, torch._dynamo.config as config
        config.recompile_limit = 9
        print(torch.compile(lambda: torch.rand(()), backend="eager")().item())
        assert config.recompile_limit != 9
    """
    project.write("train.py", script)
    assert culprits(project.json("run", "--", "python", "train.py")) == [["torch._dynamo.config.recompile_limit=9"]]
    warm = [each.number for each in project.session("train-1").history.trials.values() if not each.clean]
    assert len({project.json("show", "--trial", each)["output"].split()[0] for each in warm[:3]}) == 3


@pytest.mark.slow
def test_a_script_that_prepares_an_import_is_not_forked(project):
    project.write("site-packages/eager.py", "import sys, torch\nis_prepared = 'marker' in sys.modules")
    script = """
        import sys, torch
        sys.modules["marker"] = None
        import eager
        assert eager.is_prepared
        torch.nn.Linear(2, 2)(torch.ones(2))
    """
    project.write("train.py", script)
    project.environment["PYTHONPATH"] += f":{project.folder / 'site-packages'}"
    result = project.json("run", "--repeat=1", "--", "python", "train.py")
    assert result["outcome"] == "no_failure"
    assert "each trial starts from scratch" in result["notes"][0]
