"""Compiling CUDA source to a cubin with NVRTC, which needs no GPU."""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbisect import wire
from kbisect.errors import UsageError
from kbisect.model.places import cache_folder

_PRELUDE = Path(__file__).with_name("prelude.cuh")
_HOST_HEADERS = (
    "math.h float.h cfloat limits.h climits stdint.h cstdint stddef.h cstddef stdio.h cstdio stdlib.h cstdlib "
    "assert.h cassert cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h string.h iostream"
)
# These are libcu++'s, under their usual names.
_STANDARD_HEADERS = "algorithm array cmath cstring limits tuple type_traits utility"
# An older libcu++ lacks some, hides some under another name, and redefines NAN and INFINITY as no constants.
_STANDARD_HEADER = """
#if __has_include(<cuda/std/{name}>)
#include <cuda/std/{name}>
#elif __has_include(<cuda/std/__{name}_>)
#include <cuda/std/__{name}_>
#endif
#undef NAN
#undef INFINITY
#define NAN KBISECT_NAN
#define INFINITY KBISECT_INFINITY
namespace std {{ using namespace ::cuda::std; }}
"""
# NVRTC refuses CUB's umbrella header, for its host code. These are the parts that a kernel can call.
# The histogram is last: in CUDA 12, parts that follow it include Thrust's host code.
_CUB = (
    "block_discontinuity block_exchange block_load block_merge_sort block_radix_sort block_reduce block_scan "
    "block_store warp_load warp_reduce warp_scan warp_store block_histogram"
)
_LOCAL_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_KEPT_SECONDS = 30 * 86400


class CudaCompileError(Exception):
    pass


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbols: dict[str, str]  # by entry point: its mangled name
    parameters: dict[str, list[str]]  # by entry point: the C++ types of its parameters


def cuda_core() -> Any:
    try:
        import cuda.core
    except ImportError:
        raise UsageError("CUDA kernels need cuda-core. In kbisect's folder: pip install '.[cuda]'") from None
    return cuda.core


def own_folders(path: Path, options: Mapping[str, Any]) -> list[Path]:
    given = options.get("include_path") or []
    return [path.parent, *map(Path, [given] if isinstance(given, str | os.PathLike) else given)]


def included_files(text: str, folders: list[Path]) -> list[Path]:
    found: list[Path] = []
    waiting = [(text, folders[0])]
    while waiting:
        text, folder = waiting.pop()
        for path in ((each / name).resolve() for name in _LOCAL_INCLUDE.findall(text) for each in (folder, *folders)):
            if path.is_file() and path not in found:
                found.append(path)
                waiting.append((path.read_text(errors="replace"), path.parent))
    return found


def compile_source(text: str, path: Path, entries: tuple[str, ...], arch: str, options: dict[str, Any]) -> Binary:
    """Compiles the text, with a cache on disk. `path` names it in messages, and says where its own includes are."""
    core = cuda_core()
    headers = [header.read_bytes() for header in (_PRELUDE, *included_files(text, own_folders(path, options)))]
    question = repr((text, str(path), entries, arch, sorted(options.items()), headers, _nvrtc_version()))
    saved = _folder() / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.bin"
    with suppress(OSError, ValueError):
        return wire.unpack(saved.read_bytes(), Binary)

    probes = [f"kbisect_signature<decltype({entry})>" for entry in entries]
    settings = {"std": "c++17", **options, "arch": arch, "name": str(path), "pre_include": str(_PRELUDE)}
    settings["include_path"] = [*map(str, own_folders(path, options)), *_include_path()]
    try:
        made = core.Program(text, "c++", core.ProgramOptions(**settings)).compile("cubin", (*entries, *probes))
    except Exception as error:
        if "NVRTC_ERROR" not in str(error):
            raise
        log = str(error).partition("compilation log:")[2].replace("\\x00", "").strip("\0 \n") or str(error)
        raise CudaCompileError(f"{path.name} does not compile:\n{log}") from None
    names = {key: os.fsdecode(value) for key, value in made.symbol_mapping.items()}
    binary = Binary(
        bytes(made.code),
        {entry: names[entry] for entry in entries},
        {entry: _parameters(names[probe]) for entry, probe in zip(entries, probes, strict=True)},
    )
    with suppress(OSError), tempfile.NamedTemporaryFile(dir=saved.parent, delete=False) as draft:
        draft.write(wire.pack(binary))
        draft.flush()
        os.replace(draft.name, saved)
    return binary


@functools.cache
def _folder() -> Path:
    folder = cache_folder("cubins") or Path(tempfile.mkdtemp())
    for path in folder.glob("*.bin"):
        with suppress(OSError):
            if time.time() - path.stat().st_atime > _KEPT_SECONDS:
                path.unlink()
    return folder


@functools.cache
def _include_path() -> list[str]:
    from cuda import pathfinder

    texts = dict.fromkeys(_HOST_HEADERS.split(), "")
    texts |= {name: _STANDARD_HEADER.format(name=name) for name in _STANDARD_HEADERS.split()}
    texts["cub/cub.cuh"] = "".join(f"#include <cub/{name.partition('_')[0]}/{name}.cuh>\n" for name in _CUB.split())
    stand_ins = _folder() / f"include-{zlib.crc32(repr(texts).encode())}"
    (stand_ins / "cub").mkdir(parents=True, exist_ok=True)
    for name in (name for name in texts if not (stand_ins / name).exists()):
        with tempfile.NamedTemporaryFile("w", dir=stand_ins, delete=False) as draft:
            draft.write(texts[name])
        os.replace(draft.name, stand_ins / name)  # another job may be reading it
    found = [pathfinder.find_nvidia_header_directory(library) for library in ("cudart", "cccl", "nvcc")]
    return [str(stand_ins), *filter(None, found)]


@functools.cache
def _nvrtc_version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


def _parameters(mangled_probe: str) -> list[str]:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    inside = demangle(mangled_probe.encode(), None, None, None).decode().partition("(")[2].rpartition(")>")[0]
    types, depth = [""], 0
    for letter in inside:
        depth += (letter in "<(") - (letter in ">)")
        if letter == "," and not depth:
            types.append("")
        types[-1] += letter
    qualifiers_and_commas = r"\b(const|volatile|restrict|__restrict)\b|[, ]+$|^[, ]+"
    return [re.sub(qualifiers_and_commas, "", each).replace(" *", "*").strip() for each in types if each]
