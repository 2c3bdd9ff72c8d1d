"""Kills, full and read-only disks, ill-behaved workloads, and the stated limits."""

import os
import random
import signal
import subprocess
import time

import pytest
from support import COMMAND, by_change, culprits, namespace_or_skip, wait_until

KILLS = int(os.environ.get("KBISECT_TEST_KILLS", "15"))
WORKLOAD = """
    echo "$@" >> "$RUNS"
    case " $* " in *" a7 "*"a31 "*) exit 1;; esac
"""
HUNT = ["run", "--name=s", *(f"--arg=a{number}" for number in range(40)), "--", "sh", "work.sh"]


def history(project):
    return [(trial.number, trial.on, trial.verdict.status) for trial in project.trials("s")]


def test_kills_at_random_moments_lose_and_repeat_no_recorded_trial(project, tmp_path_factory):
    project.write("work.sh", WORKLOAD)
    runs = tmp_path_factory.mktemp("runs") / "runs"
    project.environment["RUNS"] = str(runs)
    hunt = [HUNT[0], f"--allow-writes={runs.parent}", *HUNT[1:]]
    began = time.monotonic()
    assert culprits(project.json(*hunt)) == [["a31", "a7"]]
    whole, uninterrupted, rng, kills = time.monotonic() - began, history(project), random.Random(0), 0
    while kills < KILLS:
        subprocess.run(["rm", "-r", "sessions/s", runs], check=True)
        recorded, kills_before, ended = [], kills, False
        while not ended:
            process = project.start(*(["resume", "s"] if (project.folder / "sessions/s").exists() else hunt))
            if rng.random() < 0.25:  # anywhere in start-up too
                time.sleep(rng.uniform(0, whole / 2))
            else:
                wait_until(lambda: len(history(project)) > len(recorded) or process.poll() is not None)  # noqa: B023
                time.sleep(rng.uniform(0, 0.05))
            process.send_signal(signal.SIGKILL)
            ended = process.communicate() and process.returncode != -signal.SIGKILL
            assert process.returncode in (1, -signal.SIGKILL)
            kills += not ended
            assert history(project)[: len(recorded)] == recorded
            recorded = history(project)
        assert recorded == uninterrupted
        assert len(runs.read_text().splitlines()) <= len(recorded) + kills - kills_before
    wait_until(lambda: not project.processes())


def in_mounts(project, script):
    """Shell lines in a mount namespace, where `kbisect` is the command."""
    words = [*namespace_or_skip("mount"), "sh", "-c", f'kbisect() {{ {" ".join(COMMAND)} "$@"; }}\n{script}']
    return subprocess.run(words, env=project.environment | {"RUNS": "/dev/null"}, capture_output=True, text=True)


def test_a_full_disk_stops_the_hunt_and_loses_nothing(project):
    project.write("work.sh", WORKLOAD)
    done = in_mounts(
        project,
        f"""
        mkdir sessions && mount -t tmpfs -o size=1m none sessions || exit 77
        kbisect {" ".join(HUNT).replace("run ", "run --max-trials=4 ")} 2> /dev/null
        cat /dev/zero > sessions/ballast 2> /dev/null
        kbisect resume s; echo "full: $?"
        rm sessions/ballast
        kbisect resume s; echo "mended: $?"
        cp -r sessions/s kept
        """,
    )
    if done.returncode == 77:
        pytest.skip("no tmpfs can be mounted here")
    assert "No space left on device. The trials recorded so far are safe" in done.stderr
    assert ("full: 2" in done.stdout, "mended: 1" in done.stdout) == (True, True)
    kept = project.json("show", "kept", "--trials")
    assert culprits(kept) == [["a31", "a7"]]
    assert [trial["trial"] for trial in kept["history"]] == list(range(1, kept["trials"] + 1))


def test_a_read_only_folder_can_be_read_and_refuses_the_rest(project):
    project.write("work.sh", WORKLOAD)
    project.run(*HUNT, RUNS="/dev/null")
    done = in_mounts(
        project,
        """
        mount --bind sessions sessions && mount -o remount,bind,ro sessions || exit 77
        for words in "show s" "report s -o s.html" "resume s" "run --arg=a -- true"
        do kbisect $words; echo "exit $?"; done
        """,
    )
    if done.returncode == 77:
        pytest.skip("no folder can be made read-only here")
    assert [line for line in done.stdout.splitlines() if line.startswith("exit")] == [f"exit {n}" for n in (0, 0, 2, 2)]
    assert done.stderr.count("Read-only file system") == 2


def test_of_two_writers_one_is_refused(project):
    project.write("work.sh", 'while [ -e hold ]; do sleep 0.05; done; [ -z "$1" ]')
    project.write("hold", "")
    first = project.start("run", "--name=s", "--arg=x", "--allow-writes=.", "--", "sh", "work.sh")
    wait_until(lambda: list(project.folder.glob("sessions/s/logs/*")))
    for words in (["resume", "s"], ["mark", "s", 1, "bad"]):
        assert "in use by another kbisect" in project.json(*words)["error"]
    (project.folder / "hold").unlink()
    first.communicate()
    assert culprits(project.json("show", "s")) == [["x"]]


def test_a_workload_that_forks_daemons_reads_stdin_or_eats_memory(project):
    project.hunt("""
        def test():
            assert sys.stdin.read() == ""
            if os.fork() == 0:
                os.setsid()
                if os.fork() == 0: time.sleep(1000)
                os._exit(0)
            hoard = []
            while 1 in ON and len(hoard) < 150:
                hoard.append(b"x" * (20 << 20))
                time.sleep(0.005)
        hunt = kbisect.Hunt(test=test, changes=toggles(3))
    """)
    found = by_change(project.anew().json("run", "hunt.py", "--memory-limit=1.2G", stdin="not for the workload"))
    assert (list(found), found["t1"]["status"]) == (["t1"], "out_of_memory")
    assert "over the --memory-limit of 1.20 GiB, in test (hunt.py:" in found["t1"]["detail"]
    assert not project.processes()
    assert "such as 8G" in project.json("run", "hunt.py", "--memory-limit=8")["error"]


@pytest.mark.parametrize(
    ("hunt", "words"),
    [
        ("test=bool, changes=toggles(100_001)", "100,001 changes, and the limit is 100,000"),
        ("test=lambda: [0.5] * 100_001, changes=toggles(1)", "100,001 numbers, and the limit is 100,000"),
        ("test=bool, changes=[kbisect.Toggle('x' * (65 << 20), int)]", "over the limit of 64 MiB"),
        ("lambda: lambda x: eval('[' * 70 + 'x' + ']' * 70), lambda: torch.ones(1), toggles(1)", "more than 64 deep"),
    ],
)
def test_each_limit_is_named_and_no_change_is_blamed(project, hunt, words):
    project.hunt(f"hunt = kbisect.Hunt({hunt})")
    result = project.json("run", "hunt.py")
    assert words in result.get("error", result.get("reason"))
    assert not result.get("findings")


def test_a_full_scratch_disk_is_no_verdict_and_a_resume_tries_again(project):
    project.hunt("hunt = kbisect.Hunt(nn.ReLU, lambda: torch.randn(1 << 20), toggles(1))")
    done = in_mounts(
        project,
        """
        mkdir small && mount -t tmpfs -o size=6m none small || exit 77
        (export TMPDIR=$PWD/small; kbisect run hunt.py; echo "full: $?")
        """,
    )
    if done.returncode == 77:
        pytest.skip("no tmpfs can be mounted here")
    assert ("full: 2" in done.stdout, "is full. Make room there" in " ".join(done.stderr.split())) == (True, True)
    assert (project.trials(), project.json("resume")["outcome"]) == ([], "no_failure")
