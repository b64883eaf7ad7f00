"""Compiles the native kernels for the machine's CPU at their first use, and caches the result.

Compiling on the machine, and not in the wheel, serves a clone and an installed package alike, and uses the
FFI header of the jax that is installed.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import archspec.cpu
import jax

from ppo_jax.backends.base import Unusable
from ppo_jax.utils import devices
from ppo_jax.utils.files import publishing

SOURCE = Path(__file__).with_name("src")
KERNELS = ("pack", "actor", "critic", "act", "gradient", "epochs", "threefry")

# Not -ffast-math: it would let the compiler assume that there is no NaN, and a diverged run would go on.
_FLAGS = (
    "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fvisibility=hidden -fPIC -shared"
)
_HOW_TO_INSTALL = "Install one (apt install g++, or xcode-select --install on a Mac), or name it in CXX"


class InstructionSet(NamedTuple):
    """A kind of CPU that the kernels are built for.

    Attributes:
        needs: The CPU features that it uses, by archspec's names.
        flags: The compiler's flags.
        lanes: The floats in a register.
        block_vectors: The registers across a block of the matrix product.
    """

    name: str
    needs: tuple[str, ...]
    flags: str
    lanes: int
    block_vectors: int


INSTRUCTION_SETS = (  # the best first
    InstructionSet("avx512", ("avx512f", "avx512dq"), "-mavx512f -mavx512dq -mfma", 16, 4),
    InstructionSet("avx2", ("avx2", "fma"), "-mavx2 -mfma -mtune=haswell", 8, 2),
    InstructionSet("neon", ("neon",), "", 4, 4),
)


@dataclass(frozen=True)
class Library:
    """A build of the kernels that XLA can call.

    Attributes:
        build: The instruction set's name and a hash of the machine code, such as `avx2-1f0c33d7`.
    """

    build: str
    isa: InstructionSet

    def target(self, kernel: str) -> str:
        """Returns the name by which a program calls one of `KERNELS`."""
        return f"ppo_jax_{kernel}_{self.build}"


_loaded: dict[str, Library] = {}  # by the name of the file
_registered: set[Library] = set()
_loading = threading.Lock()


def supported() -> list[InstructionSet]:
    return [isa for isa in INSTRUCTION_SETS if all(name in archspec.cpu.host() for name in isa.needs)]


def best_instruction_set() -> InstructionSet:
    if not (choices := supported()):
        raise Unusable("they need a CPU with AVX2, AVX-512 or 64-bit NEON")
    return choices[0]


def flags(isa: InstructionSet) -> list[str]:
    sizes = f"-DLANES={isa.lanes}", f"-DBLOCK_VECTORS={isa.block_vectors}"
    return [*_FLAGS.split(), *isa.flags.split(), *sizes, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def load(isa: InstructionSet, meanwhile: Callable[[], object] = lambda: None) -> Library:
    """Returns the kernels, registered with XLA. Raises `Unusable` if they cannot be built or loaded.

    Args:
        meanwhile: Work to do while the compiler runs, if it has to.
    """
    name = f"{isa.name}-{_digest(isa)}.so"
    with _loading:
        if name not in _loaded:
            _loaded[name] = _register(isa, name, meanwhile)
        return _loaded[name]


def _register(isa: InstructionSet, name: str, meanwhile: Callable[[], object]) -> Library:
    with contextlib.ExitStack() as cleanup:
        cache = devices.cache_folder("native")
        if not cache or not (os.access(cache, os.W_OK) or (cache / name).exists()):
            cache = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        path = cache / name
        try:
            if not path.exists():
                with publishing(path) as draft:  # other jobs may be building the same file
                    _compile(isa, draft, meanwhile)
            shared_object = ctypes.CDLL(str(path))
            library = Library(f"{isa.name}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}", isa)
        except OSError as error:
            raise Unusable(f"they could not be loaded ({error}). Delete {path} to rebuild them") from error
    if library not in _registered:  # other flags may have given the same code, and XLA takes a name once
        for kernel in KERNELS:
            handler = jax.ffi.pycapsule(getattr(shared_object, f"ppo_jax_{kernel}"))
            jax.ffi.register_ffi_target(library.target(kernel), handler, platform="cpu")
        _registered.add(library)
    return library


def _digest(isa: InstructionSet) -> str:
    """Returns a hash of all that a build depends on, since nodes of several kinds may share one cache.

    Only a compiler that CXX names counts, so that a node without one can use what a login node has built.
    """
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    conditions = os.environ.get("CXX", ""), flags(isa), platform.system(), platform.libc_ver()
    digest = hashlib.sha256(repr(conditions).encode())
    for path in (header, *sorted(SOURCE.glob("*.*"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            raise Unusable(f"they need a C++ compiler, and CXX names {named[0]}, which does not exist")
        return named
    if installed := next(filter(shutil.which, ("c++", "g++", "clang++")), None):
        return [installed]
    raise Unusable(f"they need a C++ compiler, and there is none. {_HOW_TO_INSTALL}")


def _compile(isa: InstructionSet, output: Path, meanwhile: Callable[[], object]) -> None:
    compiler, files = _compiler(), ["-isystem", jax.ffi.include_dir(), str(SOURCE / "kernels.cc")]
    command = [*compiler, *flags(isa), *files, "-o", str(output)]
    # A signal to the trainer's process group must not look like a failure of the compiler.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, errors="replace", start_new_session=True
    ) as process:
        meanwhile()
        messages = process.communicate()[1]
    if process.returncode:
        lines = messages.strip().splitlines() or [f"exit code {process.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])[-200:]
        hint = f"They need GCC or Clang, for C++17. {_HOW_TO_INSTALL}"
        if os.environ.get("CXXFLAGS"):
            hint = "Try without CXXFLAGS"
        raise Unusable(f"{compiler[0]} failed to compile them ({cause}). {hint}")
