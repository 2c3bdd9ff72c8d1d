"""The app, by keyboard, over scripted hunts."""

from driver import driving, example, new_session

from kbisect.session.session import Session
from kbisect.tui import keys

HUNT = """
    import sysconfig
    library = sysconfig.get_path("purelib") + "/torch/module.py"
    exec(compile("def _call_impl(f): return _inner(f)\\ndef _inner(f): return f()", library, "exec"))
    changes = [ChangeInfo("settings.tile=8", "flag", target="settings.tile", value="8", default="4")]
    changes += [ChangeInfo(f"kernel@{n}.1", "replace", kernel="kernel", target=f"{n}.1") for n in range(6)]
    def kernel(): raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")
    def trial(on):
        print("kernel at 3")
        while (here / "hang").exists(): yield
        if {"settings.tile=8", "kernel@2.1"} <= on: _call_impl(kernel)
"""
CULPRIT = ["settings.tile=8", "kernel@2.1"]


async def test_running_the_search(scripted):
    async with driving(new_session(scripted, HUNT), (80, 24)) as user:
        await user.see("PAUSED", "settings.tile 4→8", "7 suspects", "q Quit")
        assert not user.trials
        await user.press("s")
        await user.settle(1)
        scripted.write("hang", "")
        await user.press("J", *"Fused=plain.norm", "enter")
        await user.told("--reference is for")
        await user.press("U", *"Fused", "enter", "t", *"900", "enter", "a")
        await user.see("RUNNING", "#2 run", "/15m00s", "kernel at 3")
        await user.press("K")
        await user.settle(2)
        assert user.trials[1].set_aside == "killed by hand"
        await user.press("a")
        await user.see("#3 run")
        await user.press("p")
        (scripted.folder / "hang").unlink()
        await user.settle(3)
        await user.see("PAUSED", "Traceback of trial 3", "hunt.py:", "in kernel")
        await user.press("a")
        await user.see("FOUND", "Found 1 culprit", "✗ settings.tile")
        assert user.app.live.result.findings[0].changes == CULPRIT
        await user.press("w", *"out", "enter")
        await user.told("are real")
        options = user.app.live.session.state.options
        assert (options.trust, options.allow_writes) == (["Fused"], [str(scripted.folder / "out")])
        assert user.covered(keys.SEARCH)


async def test_steering_by_the_changes(scripted):
    async with driving(new_session(scripted, HUNT)) as user:
        await user.see("7 of 7 selected")
        await user.press("left_square_bracket", "right_square_bracket")
        assert user.selection == ["kernel@1.1", "kernel@2.1"]
        await user.press("r")
        await user.settle(1)
        assert user.trials[0].verdict.status == "pass"
        await user.press("slash", *"tile", "enter")
        assert "2.1" not in user.text.split("Output")[0]
        await user.press("A", "escape", "end", "space", "space")
        assert user.selection == ["settings.tile=8", "kernel@1.1", "kernel@2.1"]
        await user.press("x", "up", "P")
        await user.see("⊘ 5.1", "▲ 4.1")
        await user.press("P", "left")
        await user.see("▸ kernel")
        await user.press("n")
        await user.see("FOUND")
        assert [trial.on.bit_count() for trial in user.trials if trial.purpose == "all"][:1] == [3]
        assert user.app.live.result.excluded == ["kernel@5.1"]
        await user.press("home", "down", "e", "x", "enter")
        await user.told("is a number")
        await user.press("e", *"16", "enter")
        await user.see("4→16", "⊘ settings.tile")
        await user.press("a")
        await user.see("NO FAILURE")
        assert user.covered(keys.CHANGES)
    async with driving(Session(scripted.folder / "sessions/hunt-1", write=True)) as user:
        await user.see("NO FAILURE", "⊘ 5.1")
        assert set(user.selection) == {"settings.tile=16", "kernel@1.1", "kernel@2.1"}


async def test_judging_and_comparing_trials(scripted):
    async with driving(new_session(scripted, HUNT)) as user:
        await user.press("s")
        await user.settle(1)
        await user.press("s")
        await user.settle(2)
        await user.see("frames in torch")
        assert "in _call_impl" not in user.app.screen.detail.text.plain
        await user.press("tab", "T")
        assert "in _call_impl" in user.app.screen.detail.text.plain
        await user.press("c", "up")
        await user.see("Trial 2 and trial 1", "Only in #2: 7", "Changes: in trial 1")
        await user.press("c", "n")
        await user.told("did not fail")
        await user.press("Y")
        await user.told("kbisect run --only=")
        await user.press("F")
        await user.told("No file of trial")
        await user.press("down", "g")
        await user.see("marked good", "everything passed")
        await user.press("S")
        await user.see("marked skip")
        await user.press("b")
        await user.see("marked bad")
        await user.press("u", "u", "u")
        await user.until(lambda: not user.app.live.session.history.marks)
        await user.press("up", "v")
        assert user.selection == []
        await user.press("tab", "down", "n")
        await user.see("FOUND")
        assert user.covered(keys.TRIALS)


async def test_manual_mode_asks_for_each_verdict(scripted):
    text = "changes, trial = toggles(4), lambda on: print('blurry' if 't2' in on else 'sharp')"
    async with driving(new_session(scripted, text, manual=True)) as user:
        await user.press("a")
        for number in range(1, 9):
            await user.until(lambda number=number: f"Was trial {number} good" in user.text or "FOUND" in user.text)
            if "FOUND" in user.text:
                break
            await user.until(
                lambda number=number: f"Output of trial {number}" in user.text and user.app.screen.output.lines
            )
            await user.press("b" if "blurry" in user.text else "g")
        assert user.app.live.result.findings[0].changes == ["t2"]


async def test_a_session_that_runs_elsewhere_is_followed_read_only(scripted):
    folder = example(scripted)
    with Session(folder, write=True) as writer:
        count = len(writer.history.trials)
        async with driving(Session(folder)) as user:
            await user.see("FOLLOWING", f"{count} trials")
            await user.press("a")
            await user.told("read-only")
            writer.record("trial", **writer.history.trials[2].to_record() | {"number": count + 1})
            await user.see(f"{count + 1} trials")
            writer.close()
            await user.see("READ-ONLY")
            await user.press("a")
            await user.until(lambda: user.app.live.controls)


async def test_outside_text_stays_text_in_a_light_theme(scripted):
    text = r"""
        def trial(on):
            if not on: return
            task.on_output(b"[/a/b.py] layers[i] \x1b[2J\x07 \xff\n" + b"x" * 1_000_000)
            raise ValueError("[/bold] \x1b]0;title\x07 \udcff " + "y" * 1_000_000 + "\n[red]more")
        changes = [ChangeInfo("[/a][b]\x1b[31m\n" + "z" * 1_000_000, "toggle")]
    """
    async with driving(new_session(scripted, text), (200, 60)) as user:
        user.app.theme = "textual-light"
        await user.press("a")
        await user.see("FOUND", r"[/a][b]\x1b[31m\n")
        await user.press("tab", "home", "down")
        await user.see(r"ValueError: [/bold] \x1b]0;title\x07 \udcff")
        assert any(r"[/a/b.py] layers[i] \x1b[2J\x07 \xff" in line for line in user.app.screen.output.lines)
        for screen in ("f", "escape", "slash", "left_square_bracket", "slash", "enter", "l"):
            await user.press(screen)
            assert not {"\x1b", "\x07", "\udcff"} & set(user.text)


async def test_a_flag_can_be_edited_while_the_reference_runs(scripted):
    text = (
        HUNT
        + """
    traits = Traits(has_reference=True)
    def reference():
        while (here / "slow reference").exists(): yield
    """
    )
    waiting = scripted.write("slow reference", "")
    async with driving(new_session(scripted, text)) as user:
        await user.see("7 of 7 selected")
        await user.press("a")
        await user.see("Computing the reference")
        await user.press("home", "down", "e", *"16", "enter")
        await user.see("4→16")
        waiting.unlink()
        await user.see("NO FAILURE")


async def test_searching_and_sorting_the_panes(scripted):
    text = HUNT.replace('print("kernel at 3")', 'print("[rank 0] first\\n[rank 1] Second" + "\\nmore" * 99)')
    async with driving(new_session(scripted, text)) as user:
        bells = []
        user.app.bell = lambda: bells.append(1)
        await user.press("a")
        await user.see("FOUND")
        await user.until(lambda: bells)
        screen = user.app.screen
        await user.press("O")
        await user.told("No site has an error")
        await user.press("N")
        await user.told("search with / first")
        await user.press("tab", "slash", *"MAT1", "enter")
        first = screen.trials.item
        await user.press("N")
        assert "mat1" in first.verdict.detail
        assert "mat1" in screen.trials.item.verdict.detail
        assert screen.trials.item.number > first.number
        await user.press("O")
        await user.see("Trials, by status")
        assert (screen.trials.cursor, screen.trials.item.verdict.status) == (0, "exception")
        await user.press("question_mark")
        assert user.app.screen.query_one("#help").text.plain.startswith("Trials  (here)")
        await user.press("escape", "tab", "slash", *"second", "enter")
        await user.see("[rank 1] Second")
        await user.press("i", "i")
        await user.see(", rank 1")
        assert screen.output.lines == ["Second"]
        await user.press("i", "tab", "slash", *"nowhere", "enter")
        await user.told("Nothing in this pane holds")
        await user.press("z")
        assert screen.maximized is screen.detail
        assert user.covered([*keys.ANY_PANE, keys.SORT, *keys.OUTPUT])
