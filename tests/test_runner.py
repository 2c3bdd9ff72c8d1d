"""Real trials that crash, hang, fork and fill their pipes."""

import signal
import tempfile
from pathlib import Path

import pytest
from support import by_change, culprits, wait_until

from kbisect.model.trial import Status


@pytest.mark.slow
def test_every_way_to_die_has_its_status_and_traceback(project):
    project.hunt("""
        def segfault(): ctypes.string_at(0)
        def leave(): os._exit(0)
        def starve():
            time.sleep(0.7)
            ctypes.CDLL(None).kill(os.getpid(), 9)
        def hang():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while True: ctypes.PyDLL(None).sleep(1000)
        def throw(): raise KeyError("lost 12")
        def allocate(): torch.empty(1 << 60, dtype=torch.uint8)
        FAULTS = [segfault, leave, starve, hang, throw, allocate]
        def test():
            for index in sorted(ON): FAULTS[index]()
        hunt = kbisect.Hunt(test=test, changes=toggles(6))
    """)
    result = project.anew().json("run", "hunt.py", "--timeout", 2)
    assert (result["outcome"], result["exit"]) == ("found", 1)
    expected = {
        "t0": ("crash", "segfault", "SIGSEGV"),
        "t1": ("crash", "leave", "status 0"),
        "t2": ("out_of_memory", "starve", "SIGKILL"),
        "t3": ("timeout", "hang", "after 2 s"),
        "t4": ("exception", "throw", "KeyError"),
        "t5": ("out_of_memory", "allocate", "allocate"),
    }
    assert culprits(result) == [[change] for change in expected]
    trials = project.session().history.trials
    for change, (status, function, words) in expected.items():
        finding = by_change(result)[change]
        assert finding["status"] == status
        assert words in finding["detail"]
        assert f"in {function}\n" in trials[finding["witness"]].verdict.traceback
        assert trials[finding["witness"]].phase == "run"
    assert not list(project.folder.glob("core*"))
    assert not project.processes()


def test_output_streams_live_and_never_mixes_with_the_result(project):
    project.hunt("""
        print("at import")
        def test():
            print("from python")
            ctypes.CDLL(None).printf(b"from C\\n")
            os.write(2, b"\\xff\\x93 not text\\n")
            assert sys.stdin.read() == ""
            while not os.path.exists("go"): time.sleep(0.02)
        hunt = kbisect.Hunt(test=test, changes=toggles(1))
    """)
    process = project.start("run", "hunt.py", "--json")
    log = project.folder / "sessions/hunt-1/logs/0001.log"
    wait_until(lambda: log.exists() and log.read_bytes() == b"from python\nfrom C\n\xff\x93 not text\n")
    project.write("go", "")
    assert process.communicate()[0].startswith('{\n  "schema_version": 1')
    assert process.returncode == 0


DAEMONS = """
    def test():
        for pid in open("daemons").read().split():
            assert not os.path.exists(f"/proc/{pid}"), "an earlier trial's daemon is alive"
        subprocess.run("setsid sh -c 'echo $$ >> daemons; exec sleep 1000' & sleep 0.2", shell=True)
        if ON:
            open("hanging", "w").write(os.environ["TORCHINDUCTOR_CACHE_DIR"])
            time.sleep(1000)
    hunt = kbisect.Hunt(test=test, changes=toggles(1), timeout=900)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_kbisect(project, number):
    project.hunt(DAEMONS)
    project.write("daemons", "")
    process = project.start("run", "hunt.py")
    hanging = project.folder / "hanging"
    cache = Path(wait_until(lambda: hanging.exists() and hanging.read_text()))
    process.send_signal(number)
    process.communicate()
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not project.processes())
    assert not (Path(tempfile.gettempdir()) / cache.relative_to(tempfile.gettempdir()).parts[0]).exists()
    assert [trial.verdict.status for trial in project.trials()] == [Status.PASS]


def test_a_workload_that_closes_its_descriptors_is_still_judged(project):
    project.hunt("""
        def test():
            os.closerange(3, 1024)
            return 1 not in ON
        hunt = kbisect.Hunt(test=test, changes=toggles(3))
    """)
    result = project.json("run", "hunt.py")
    assert (culprits(result), result["findings"][0]["status"]) == ([["t1"]], "wrong_result")


def test_a_dead_template_is_replaced_and_never_blamed_on_a_change(project):
    project.hunt("""
        def test():
            if ON and not os.path.exists("once"):
                open("once", "w").close()
                os.kill(os.getppid(), 9)
                time.sleep(100)
        hunt = kbisect.Hunt(test=test, changes=toggles(2))
    """)
    assert project.json("run", "hunt.py")["outcome"] == "no_failure"
    assert project.trials()[1].set_aside


def test_threads_started_at_import_make_it_fall_back_and_say_so_once(project):
    project.hunt("""
        torch.set_num_threads(2)
        torch.randn(2000, 2000).exp().sum()
        def test():
            torch.randn(2000, 2000).exp().sum()  # hangs in a fork of a process that has used OpenMP
            return 2 not in ON and torch.get_num_threads() == 2
        hunt = kbisect.Hunt(test=test, changes=toggles(4))
    """)
    result = project.anew().json("run", "hunt.py", "--timeout", 30)
    assert culprits(result) == [["t2"]]
    assert result["stderr"].count("makes a fork unsafe") == 1


def test_setup_runs_once_and_trials_cannot_spoil_it(project):
    project.hunt("""
        def setup():
            open("loads", "a").write("x")
            torch.randn(2000, 2000).exp()
            return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        def vandal(module, x):
            y = nn.functional.linear(x, module.weight, module.bias)
            module.weight.zero_()
            return y
        hunt = kbisect.Hunt(
            setup=setup, model=lambda net: net, inputs=lambda net: torch.randn(2, 4),
            changes=[kbisect.Replace("1", vandal), kbisect.Replace("0", nn.Linear.forward, name="fine")],
        )
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["vandal@1"]]
    assert "overwrote parameter 1.weight" in result["findings"][0]["detail"]
    assert (project.folder / "loads").read_text() == "x"


def test_an_env_change_is_set_before_the_interpreter_starts(project):
    project.hunt("""
        hunt = kbisect.Hunt(
            test=lambda: not (sys.flags.optimize and 1 in ON),
            changes=[*toggles(3), kbisect.Env("PYTHONOPTIMIZE", 1)],
        )
    """)
    result = project.json("run", "hunt.py")
    assert culprits(result) == [["PYTHONOPTIMIZE=1", "t1"]]
    assert result["stderr"].count("new interpreter") == 1


def test_an_env_change_that_breaks_the_import_is_the_culprit(project):
    project.hunt("""
        assert "BREAK" not in os.environ
        hunt = kbisect.Hunt(test=lambda: None, changes=[kbisect.Env("BREAK", "1")])
    """)
    assert culprits(project.json("run", "hunt.py")) == [["BREAK=1"]]
    assert project.trials()[1].phase == "load"
