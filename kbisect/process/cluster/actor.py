"""The Ray actor of a slot. It unpacks the shipped files, kbisect among them, and hands over to `Slot`."""

import os
from typing import Any


def actor_class() -> type:
    """Returns the actor's class. Being local, it travels by value: a node needs no kbisect, and runs this version."""

    class KbisectSlot:
        def __init__(self, shipped: tuple[bytes, list[str]], package_folder: str, setup: bytes) -> None:
            import importlib
            import io
            import sys
            import tempfile
            import zipfile

            home = tempfile.mkdtemp(prefix="kbisect-slot-")
            packed, linked = shipped
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                for member in archive.infolist():
                    mode = 0o700 if member.is_dir() else (member.external_attr >> 16 & 0o700) | 0o600
                    os.chmod(archive.extract(member, f"{home}/files"), mode)
            for path in linked:
                os.makedirs(os.path.dirname(f"{home}/files{path}"), exist_ok=True)
                os.symlink(path, f"{home}/files{path}")
            sys.path.insert(0, f"{home}/files{package_folder}")
            self._slot = importlib.import_module("kbisect.process.cluster.slot").Slot(home, setup)

        def exchange(self, commands: bytes, seconds: float) -> Any:
            return self._slot.exchange(commands, seconds)

        def close(self) -> None:
            self._slot.close()

    return KbisectSlot
