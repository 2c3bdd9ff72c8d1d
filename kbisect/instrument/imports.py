"""Which libraries a process has imported."""

import sys
from collections.abc import Collection


def packages_since(before: Collection[str]) -> list[str]:
    """The outermost modules that have a file. Several libraries can share a namespace, such as `cuda`."""
    modules, standard = dict(sys.modules), getattr(sys, "stdlib_module_names", ())

    def has_file(name: str) -> bool:
        return bool(getattr(modules.get(name), "__dict__", {}).get("__file__"))

    outermost = (name for name in modules if name.count(".") < 2 and not has_file(name.rpartition(".")[0]))
    return [name for name in outermost if has_file(name) and name not in before and name not in standard]
