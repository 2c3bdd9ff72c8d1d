"""The start-up hook that Python imports in every process of a command that kbisect runs."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # Under a name of its own, since the command may not have kbisect installed, or may have another version.
    package = importlib.machinery.ModuleSpec("_kbisect_instrument", None, is_package=True)
    package.submodule_search_locations = [os.path.dirname(here)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    if folder := os.environ.get("KBISECT_TRACKERS_OFF"):
        importlib.import_module(f"{package.name}.trackers").switch_off(folder)
    if "KBISECT_PLAN" in os.environ:
        importlib.import_module(f"{package.name}.process").start()
    elif "KBISECT_MONITOR" in os.environ:
        importlib.import_module(f"{package.name}.process").start_monitor()

    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if shadowed and shadowed.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(shadowed)
        shadowed.loader.exec_module(module)


_start()
