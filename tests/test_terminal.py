"""The app in a real terminal."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
from support import COMMAND, wait_until


class Terminal:
    def __init__(self, project, *arguments, **variables):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            env=project.environment | {"TERM": "xterm-256color", "COLORTERM": "truecolor"} | variables,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self.seen = ""

    def read(self):
        with suppress(OSError):
            while select.select([self.master], [], [], 0)[0] and (data := os.read(self.master, 1 << 16)):
                self.seen += data.decode(errors="replace")
        return self.seen

    def expect(self, *texts):
        """Waits until the terminal has shown these texts, in this order."""
        wait_until(lambda: re.search(".*".join(map(re.escape, texts)), self.read(), re.DOTALL))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def exit_code(self):
        wait_until(lambda: self.read() and self.process.poll() is not None)
        return self.process.returncode


def test_the_demo_runs_to_its_finding_without_colour(project):
    terminal = Terminal(project, "demo", NO_COLOR="1")
    terminal.expect("Found 1 culprit")
    terminal.type("q")
    assert terminal.exit_code() == 0
    assert "fused_mlp@blocks.7.mlp" in terminal.read().rpartition("\x1b[?1049l")[2]
    assert all(red == green == blue for red, green, blue in re.findall(r"[34]8;2;(\d+);(\d+);(\d+)", terminal.seen))


def test_a_hunt_that_does_not_load_is_explained_in_the_shell(project):
    project.write("hunt.py", "def broken(:")
    terminal = Terminal(project, "tui", "hunt.py")
    assert terminal.exit_code() == 2
    assert "Syntax error" in terminal.read().rpartition("\x1b[?1049l")[2]


@pytest.mark.parametrize(("ending", "code"), [("q", 0), ("\x03", 130), ("hang up", 129), ("kill", -9)])
def test_however_it_ends_no_worker_is_left_and_nothing_is_lost(project, ending, code):
    project.hunt("""
        def test():
            if 1 in ON:
                open("hanging", "w").close()
                time.sleep(1000)
        hunt = kbisect.Hunt(test=test, changes=toggles(3), timeout=900)
    """)
    terminal = Terminal(project, "tui", "hunt.py")
    terminal.expect("3 of 3 selected")
    terminal.type("j xa")
    wait_until(lambda: terminal.read() and (project.folder / "hanging").exists())
    if ending == "hang up":
        os.close(terminal.master)
        assert terminal.process.wait(60) == code
    else:
        terminal.process.send_signal(signal.SIGKILL) if ending == "kill" else terminal.type(ending)
        assert terminal.exit_code() == code
    wait_until(lambda: not project.processes())
    session = project.session()
    assert (session.state.selection, session.history.pins) == (["t1", "t2"], {"t0": "off"})
    assert len(session.history.trials) == 1
