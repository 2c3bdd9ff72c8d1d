"""Makes a virtual environment that has given releases, and otherwise the packages of this one.

python -m benchmarks.bugs.environments transformers==4.45.2 accelerate==1.0.1    # prints the path of its Python
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "kbisect-benchmarks")


def python_with(requirements):
    """Returns the Python of an environment with these requirements. The environment is kept for the next run."""
    name = hashlib.sha1(repr((sys.prefix, sorted(requirements))).encode()).hexdigest()[:10]
    folder = HOME / name
    HOME.mkdir(parents=True, exist_ok=True)
    with open(HOME / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            venv.create(folder, clear=True, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
            (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
            if requirements:
                pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
                constraints = Path(__file__).parents[2] / "constraints.txt"
                subprocess.run([*pip, "--constraint", constraints, *requirements], check=True, stdout=sys.stderr)
            (folder / "ready").write_text("\n".join(requirements))
    return folder / "bin/python"


if __name__ == "__main__":
    print(python_with(sys.argv[1:]))
