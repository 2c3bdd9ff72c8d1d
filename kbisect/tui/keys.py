"""Every action, once. The bindings, the footer, the help and the command palette are all made from these lists."""

from typing import NamedTuple

from textual.binding import Binding, BindingType


class Key(NamedTuple):
    key: str
    action: str
    label: str
    help: str
    in_footer: bool = False

    @property
    def shown(self) -> str:
        names = {
            "slash": "/",
            "plus": "+",
            "minus": "-",
            "question_mark": "?",
            "left_square_bracket": "[",
            "right_square_bracket": "]",
        }
        return names.get(self.key, self.key)


SEARCH = [
    Key("a", "search", "Run", "Run the search", in_footer=True),
    Key("p", "pause", "Pause", "Pause once the running trial has ended", in_footer=True),
    Key("s", "step", "Step", "Run the search's next trial only"),
    Key("K", "kill", "Kill", "Kill the running trial, and pause"),
    Key("t", "timeout", "Timeout", "Change the timeout"),
    Key("U", "trust", "Trust", "Let a kernel that cannot be judged go unjudged"),
    Key("J", "reference", "Reference", "Judge a kernel against plain code of yours"),
    Key("w", "allow_writes", "Allow", "Let the command's writes to a path reach your real files"),
]
CHANGES = [
    Key("space", "toggle_change", "Toggle", "Switch a change or a group on or off", in_footer=True),
    Key("left_square_bracket", "keep_half(0)", "First half", "Keep the first half of the selection"),
    Key("right_square_bracket", "keep_half(1)", "Second half", "Keep the second half of the selection"),
    Key("A", "select_all", "All", "Select all that is shown, or none"),
    Key("r", "run_selection", "Try", "Run a trial with this selection", in_footer=True),
    Key("n", "narrow", "Narrow", "Narrow from this selection, or from the chosen failed trial"),
    Key("P", "pin('on')", "Pin", "Pin on in every trial, or unpin"),
    Key("x", "pin('off')", "Exclude", "Exclude from every trial, or include again"),
    Key("e", "edit_flag", "Edit", "Edit a flag's value"),
]
TRIALS = [
    Key("g", "mark('good')", "Good", "Mark the trial good"),
    Key("b", "mark('bad')", "Bad", "Mark the trial bad"),
    Key("S", "mark('skip')", "Skip", "Mark the trial skipped"),
    Key("u", "undo", "Undo", "Undo the last mark, pin or narrowing"),
    Key("c", "compare", "Compare", "Compare this trial with the next one you move to"),
    Key("v", "adopt_selection", "Select", "Make this trial's changes the selection"),
    Key("Y", "copy_trial", "Copy", "Copy a command line that runs this trial"),
    Key("F", "files", "Files", "Unpack the files that this trial wrote, and copy the path"),
    Key("T", "unfold", "Frames", "Show or fold the libraries' frames"),
]
ZOOM = Key("z", "zoom", "Zoom", "Fill the screen with this pane, or go back")
ANY_PANE = [
    Key("slash", "find", "Find", "Filter the changes, or search this pane; esc clears that"),
    Key("N", "find_next", "Next", "Go to the next match"),
    ZOOM,
]
SORT = Key("O", "sort", "Sort", "Sort the changes or the trials by the next column")
OUTPUT = [Key("i", "next_rank", "Rank", "Show the output of the next rank only, or of all")]
FINDING = [
    Key("d", "diff", "Diff", "Show where the finding or the trial first goes wrong", in_footer=True),
    Key("C", "source", "Code", "Show the kernel and its original, a commit, or both values", in_footer=True),
    Key("D", "debug", "Debug", "Open a Python prompt at the smallest call that fails", in_footer=True),
    Key("ctrl+d", "debug('--real')", "Real", "Open that prompt at the model's real call"),
    Key("I", "debug('--pdb')", "Into", "Step into the kernel with pdb, at the smallest call"),
    Key("o", "open_editor", "Open", "Open the faulty code, or the failing frame, in $EDITOR"),
    Key("R", "recheck", "Recheck", "Recheck the findings against the sources as they are now"),
    Key("W", "watch", "Watch", "Recheck on each save, or stop that"),
    Key("y", "copy", "Copy", "Copy the finding"),
    Key("E", "export", "Export", "Export the finding's repro and the session's report"),
    Key("B", "bundle", "Bundle", "Write a bundle for a colleague"),
]
VIEW = [
    Key("f", "findings", "Findings", "The findings and their proofs", in_footer=True),
    Key("L", "locate", "Locate", "Locate the failure inside torch.compile"),
    Key("m", "monitor", "Monitor", "The curves and the alarms of a monitored job"),
    Key("l", "app.leave", "Sessions", "Leave this hunt for the list of sessions"),
]
DIVERGENCE = [
    Key("1", "view(0)", "Layers", "The error of each module"),
    Key("2", "view(1)", "Steps", "The error of each step, and the losses or the texts"),
    Key("3", "view(2)", "Tensor", "The heat map of the tensor that is first wrong"),
    Key("4", "view(3)", "Details", "All that is known, and what each kernel ran"),
    Key("s", "next_step", "Step", "List the modules of another step", in_footer=True),
]
HEAT_MAP = [
    Key("plus", "zoom(2)", "In", "Zoom in on the cursor", in_footer=True),
    Key("minus", "zoom(0.5)", "Out", "Zoom out", in_footer=True),
    Key("x", "next_axis(1)", "→axis", "Lay another axis across", in_footer=True),
    Key("y", "next_axis(0)", "↓axis", "Lay another axis downwards", in_footer=True),
    Key("space", "hold", "Slice", "Hold the other axes at the cursor's element, or let them go", in_footer=True),
    Key("w", "worst", "Worst", "Show it all, with the cursor on the worst element"),
    Key("t", "next_tensor", "Tensor", "The next tensor that was kept", in_footer=True),
]
MONITOR = [Key("a", "hunt", "Hunt", "Hunt the step of the chosen alarm", in_footer=True)]
START = [
    Key("c", "command", "Command", "Hunt in a command or a hunt file of your own", in_footer=True),
    Key(
        "g",
        "good",
        "Good/bad",
        "Hunt the differences between a command that works and one that does not",
        in_footer=True,
    ),
    Key("m", "monitor", "Monitor", "Run a real job and watch it for late faults", in_footer=True),
    Key("h", "history", "History", "Find the commit or the value at which a command broke", in_footer=True),
    Key("r", "rename", "Rename", "Rename the session", in_footer=True),
    Key("d", "delete", "Delete", "Delete the session, after a question", in_footer=True),
]
EVERYWHERE = [
    Key("question_mark", "app.help", "Help", "This help", in_footer=True),
    Key("q", "app.quit", "Quit", "Quit; the session is saved", in_footer=True),
]
# Handled by the widgets and by Textual, and listed for the help alone.
MOVING = [
    Key("tab", "", "", "Next pane; shift+tab goes back"),
    Key("↑ ↓ j k", "", "", "Move; also page up, page down, home and end"),
    Key("← →", "", "", "Fold or unfold a group of changes"),
    Key("enter", "", "", "Open a session, or go to a trial of a proof"),
    Key("ctrl+p", "", "", "The command palette, with themes"),
]

SECTIONS = {
    "Search": SEARCH,
    "Changes": CHANGES,
    "Trials": TRIALS,
    "Output": OUTPUT,
    "Any pane": [*ANY_PANE, SORT],
    "Findings": FINDING,
    "Divergence": DIVERGENCE + HEAT_MAP,
    "Monitor": MONITOR,
    "Around the app": VIEW + MOVING + EVERYWHERE,
    "List of sessions": START,
}


def bindings(keys: list[Key], also_in_footer: str = "") -> list[BindingType]:
    return [
        Binding(key.key, key.action, key.label, show=key.in_footer or key.key in set(also_in_footer), tooltip=key.help)
        for key in keys
    ]
