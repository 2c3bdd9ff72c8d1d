"""Third parties' patch functions, taken apart."""

import pytest
from support import by_change, culprits

LIBRARY = """
    import torch
    from torch import nn

    def activate(x): return x.tanh()
    def mix(a, b): return a + b

    class Norm(nn.Module):
        def forward(self, x): return x / x.norm(dim=-1, keepdim=True)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = Norm(), nn.Linear(8, 8)
        def forward(self, x): return mix(x, activate(self.linear(self.norm(x))))

    def build(): return nn.Sequential(Block(), Block(), Block())
"""


def test_each_rebinding_is_a_change_and_mixes_with_flags(project):
    project.write("library.py", LIBRARY)
    project.write("settings.py", "fast = False")
    project.hunt("""
        import types, library, settings
        def fast_norm(self, x): return x * x.square().sum(-1, keepdim=True).rsqrt() + self.offset * settings.fast
        def apply(rope=True, model=None):
            import torch._dynamo  # rebinds parts of torch as it is imported
            library.activate = lambda x: 2 * (2 * x).sigmoid() - 1
            library.Norm = type("FastNorm", (nn.Module,), {})
            for index, block in enumerate(model):
                block.norm.offset = 0.5 * (index == 1)
                block.norm.forward = types.MethodType(fast_norm, block.norm)
                block.norm.extra_repr = lambda: "fast"
                block.forward = types.MethodType(library.Block.forward, block)  # a silent fallback
            twin = nn.Linear(8, 8)
            twin.load_state_dict(model[2].linear.state_dict())
            model[2].linear = twin
        hunt = kbisect.Hunt(library.build, lambda: torch.randn(4, 8), backward=True, changes=[
            kbisect.Patcher(apply, name="p"), kbisect.Flag("settings.fast", True, name="fast")])
    """)
    result = project.json("run", "hunt.py")
    ids = {change.id for change in project.session().state.changes}
    assert ids == {"p@library.activate", "p@0.norm", "p@1.norm", "p@2.norm", "p@2.linear", "fast"}
    assert (culprits(result), result["never_ran"]) == ([["fast", "p@1.norm"]], [])
    assert "kernel's own file" in project.json("repro")["needs"]


def test_before_the_build_things_that_only_work_together_are_one(project):
    project.write("library.py", LIBRARY)
    project.write(
        "patches.py",
        """
        def patch():
            import library
            def init(self):
                library.nn.Module.__init__(self)
                self.eps = 0.0
            library.Norm.__init__ = init
            library.Norm.forward = lambda self, x: x / (x.norm(dim=-1, keepdim=True) + self.eps)
            library.mix = lambda a, b, scale: a + scale * b
            library.Block.forward = lambda self, x: library.mix(x, library.activate(self.linear(self.norm(x))), 1)
            library.activate = lambda x: x.clamp(-1, 1)
        """,
    )
    project.hunt("""
        import patches
        def build(): return __import__("library").build()
        hunt = kbisect.Hunt(build, lambda: torch.randn(4, 8), [kbisect.Patcher(patches.patch)])
    """)
    result = project.json("run", "hunt.py")
    assert len(project.session().state.changes) == 3
    assert list(by_change(result)) == ["patch@library.activate"]


@pytest.mark.parametrize(
    ("patcher", "message"),
    [
        ("lambda model: None", "rebinds nothing"),
        ("lambda model: nn.ReLU()", "returns a new model"),
        ("lambda model: model.weight.data.mul_(2)", "writes to weights in place"),
    ],
)
def test_a_patcher_that_cannot_be_taken_apart_is_refused(project, patcher, message):
    project.hunt(f"hunt = kbisect.Hunt(lambda: nn.Linear(2, 2), lambda: torch.ones(2), [kbisect.Patcher({patcher})])")
    result = project.json("run", "hunt.py")
    assert (result["exit"], message in result["error"]) == (2, True)


def test_no_piece_is_blamed_for_what_is_no_rebinding(project):
    project.write("library.py", LIBRARY.replace("x.tanh()", "x.tanh() + len(EXTRA)") + "    EXTRA = []")
    project.hunt("""
        import library
        def patch():
            library.EXTRA.append(1)
            library.mix = lambda a, b: b + a
        hunt = kbisect.Hunt(library.build, lambda: torch.randn(4, 8), [kbisect.Patcher(patch)])
    """)
    result = project.json("run", "hunt.py")
    assert (result["outcome"], result["findings"]) == ("inconclusive", [])
    assert "all of its replacements undone" in result["reason"]


def test_an_entry_of_a_registry_is_a_piece(project):
    project.write(
        "library.py",
        """
        import collections.abc
        class Registry(collections.abc.MutableMapping):
            shared = {"act": abs}
            def __init__(self): self.own = {}
            def __getitem__(self, key): return (self.shared | self.own)[key]
            def __setitem__(self, key, value): self.own[key] = value
            __delitem__ = __iter__ = __len__ = None
        FUNCTIONS = Registry()
        """,
    )
    project.hunt("""
        import library
        def patch(): library.FUNCTIONS["act"] = lambda x: x
        def model(x): return library.FUNCTIONS["act"](x)
        hunt = kbisect.Hunt(lambda: model, lambda: torch.randn(9), [kbisect.Patcher(patch)])
    """)
    assert culprits(project.json("run", "hunt.py", "--shrink=0")) == [["patch@library.FUNCTIONS['act']"]]
