"""How soon the app draws and answers in a real terminal, for a small session and for a huge, noisy one.

python -m benchmarks.app
"""

import fcntl
import os
import pty
import random
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import kbisect
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.session.session import Session

HUNT = """
import os, time, kbisect

def test():
    if os.path.exists(__file__ + ".loud"):
        for _ in range(500):
            os.write(1, (b"noise " * 16 + b"...\\n") * 1000)
            time.sleep(0.01)

changes = [kbisect.Toggle(f"change {{index}}", int) for index in range({size})]
hunt = kbisect.Hunt(test=test, changes=changes, timeout=60)
"""


def prepare(folder, size, trials):
    """A real session, then padded with made-up passing trials."""
    hunt = folder / f"hunt{size}.py"
    hunt.write_text(HUNT.format(size=size))
    name = kbisect.run(hunt, sessions=folder, max_trials=1).session
    rng = random.Random(0)
    with Session(folder / name, write=True) as session:
        for number in range(2, trials + 1):
            session.record(
                "trial", **Trial(number, rng.getrandbits(size), Verdict(Status.PASS), "run", "by hand").to_record()
            )
    return hunt, folder / name


class Terminal:
    def __init__(self, session):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "kbisect", "tui", session],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=os.environ | {"TERM": "xterm-256color"},
        )

    def seconds_until(self, words, keys=""):
        start, seen = time.perf_counter(), b""
        os.write(self.master, keys.encode())
        while words.encode() not in seen:
            if not select.select([self.master], [], [], 60)[0]:
                raise TimeoutError(words)
            seen += os.read(self.master, 1 << 16)
        return time.perf_counter() - start


def measure(folder, size, trials, loud):
    hunt, session = prepare(folder, size, trials)
    if loud:
        Path(f"{hunt}.loud").touch()
    openings = []
    for attempt in range(5):
        terminal = Terminal(session)
        openings.append(terminal.seconds_until("Trials"))
        if attempt < 4:
            terminal.process.kill()
            terminal.process.wait()
    first_frame = statistics.median(openings)
    if loud:
        terminal.seconds_until("noise", "r")
    toggles = []
    for count in range(1, 21):
        terminal.seconds_until("▌", "j")
        toggles.append(terminal.seconds_until(f" {size - count} of", " "))
    terminal.seconds_until("in trial 1 ", "\t\x1b[H")
    moves = [terminal.seconds_until(f"in trial {number} ", "j") for number in range(2, 22)]
    terminal.process.kill()
    keys = toggles + moves
    print(
        f"{size:,} changes, {trials:,} trials{', one printing 50 MB' if loud else ''}: "
        f"first frame {first_frame:.2f} s; "
        f"a key {statistics.median(keys) * 1e3:.0f} ms, at worst {max(keys) * 1e3:.0f} ms"
    )
    return first_frame, statistics.median(keys)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        small = measure(Path(scratch), 50, 30, loud=False)
        huge = measure(Path(scratch), 5000, 10_000, loud=True)
    print(f"huge over small: first frame {huge[0] / small[0]:.1f} times, a key {huge[1] / small[1]:.1f} times")
