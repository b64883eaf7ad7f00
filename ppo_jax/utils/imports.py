"""Imports users' code without starting its training, and points at the line that failed."""

import contextlib
import hashlib
import importlib.util
import operator
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import opened

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_OURS = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_STOPPED = "__ppo_jax_stopped__"
_BY_PATH = "_ppo_jax_env_"

_OBJECT = "python:"

_this_thread = threading.local()
_objects: dict[str, Any] = {}
_opened_on_import: dict[str, opened.OpenedFiles] = {}  # by the path or the name of the module


class _StopImport(BaseException):
    """Ends an import. It is no `Exception`, so that a script's `except Exception` lets it through."""


def stop_if_importing() -> None:
    """Ends the import of a user's script, if one is under way on this thread. Call it before training."""
    if getattr(_this_thread, "importing", False):
        raise _StopImport


def resolve(address: str, setting: str, is_candidate: Callable[[Any], bool] = callable) -> Any:
    """Imports the object at `path/file.py:Name` or `pkg.mod:Name`.

    Args:
        setting: The setting or argument that holds the address, for error messages.
        is_candidate: Picks the module's members that an error suggests, if the name is not found.
    """
    if is_object(address):
        if address not in _objects:
            raise UsageError(
                f"{setting} was given as an object in Python ({address}), which this process does not have. "
                f"Use the Python that made it, or put it at the top level of a file and name it: "
                f"file.py:Name."
            )
        return _objects[address]
    place, colon, name = address.rpartition(":")
    if address.endswith(".py"):
        place, name = address, ""
    if place.endswith(".py"):
        path = Path(place).expanduser()
        module = _running_script(path, name) or _import_file(path, read_source(path, setting))
    elif colon and re.fullmatch(r"\w+(\.\w+)*", place):
        module = import_module(place)
    else:
        raise UsageError(f"{setting}={address!r} must be path/file.py:Name or pkg.mod:Name.")
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name)(module)
    candidates = [key for key, value in vars(module).items() if key[0] != "_" and is_candidate(value)]
    candidates.sort(key=lambda key: getattr(vars(module)[key], "__module__", None) != module.__name__)
    if not name:
        example = f"{place}:{[*candidates, 'Name'][0]}"
        raise UsageError(
            f"{setting} must be path/file.py:Name or pkg.mod:Name. Add the name, as in {example}."
        )
    if _STOPPED in vars(module):
        raise UsageError(
            f"{place} starts training before it defines {name}. Check the name, and put the training "
            f'under `if __name__ == "__main__":`. {suggest(name, candidates)}'
        )
    raise UsageError(
        f"{setting}: {place} has no {name}. {suggest(name, candidates) if candidates else ''}".rstrip()
    )


def register(name: str, value: Any) -> str:
    """Returns an address under which `resolve` finds an object, in this process alone."""
    _objects[_OBJECT + name] = value
    return _OBJECT + name


def is_object(address: str) -> bool:
    """Returns whether an address is from `register`."""
    return address.startswith(_OBJECT)


def files_opened_by(address: str) -> opened.OpenedFiles:
    """Returns the files that were opened as `resolve` imported the module of an address."""
    place = address.rpartition(":")[0]
    module = str(Path(place).expanduser().resolve()) if place.endswith(".py") else place
    return _opened_on_import.get(module, opened.OpenedFiles())


def address_of(constructor: Any) -> str | None:
    """Returns the address of a class or a function, or None if another process could not import it."""
    module = sys.modules.get(getattr(constructor, "__module__", ""))
    path = Path(getattr(module, "__file__", None) or "")
    try:
        if not path.is_file() or operator.attrgetter(constructor.__qualname__)(module) is not constructor:
            return None
    except AttributeError:  # it was defined in a function
        return None
    # A file that we loaded by path has a made-up module name, wherever it lies.
    by_path = constructor.__module__ == "__main__" or _BY_PATH in constructor.__module__
    if is_installed(path) and not by_path:
        return f"{constructor.__module__}:{constructor.__qualname__}"
    return f"{path.resolve()}:{constructor.__qualname__}" if path.suffix == ".py" else None


def script_path() -> Path | None:
    """Returns the Python file that this process is running, or None in a notebook or a console."""
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return path.resolve() if path.suffix == ".py" and path.is_file() else None


def _running_script(path: Path, name: str) -> ModuleType | None:
    """Returns `__main__` if it is the file at `path` and has `name` by now, so that it is not run twice."""
    main = sys.modules["__main__"]
    return main if script_path() == path.resolve() and hasattr(main, name.partition(".")[0]) else None


def is_installed(path: Path) -> bool:
    """Returns whether a file belongs to Python, to an installed package or to this library."""
    path = path.resolve()
    in_packages = not _PACKAGE_FOLDERS.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(_OURS) or path.is_relative_to(_STANDARD_LIBRARY)


def within_packages(path: Path) -> str | None:
    """Returns the path of an installed package's file from the folder of packages, or None for another."""
    folder = next((above for above in path.parents if above.name in _PACKAGE_FOLDERS), None)
    return path.relative_to(folder).as_posix() if folder else None


def culprit(error: BaseException) -> str:
    """Returns `file:line (source)` for the innermost line of the user's code that led to an error, or ""."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}:{error.lineno}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<frozen", "<string"))
    ]
    in_user_code = [frame for frame in frames if not is_installed(Path(frame.filename))]
    # An env from an installed package has no such line, so settle for one outside our libraries.
    candidates = in_user_code or [frame for frame in frames if not _is_library(Path(frame.filename))]
    if not candidates:
        return ""
    frame = candidates[-1]
    return f"{frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")


def _is_library(path: Path) -> bool:
    ours_or_jax = not {"ppo_jax", "jax", "jaxlib", "numpy"}.isdisjoint(path.parts)
    return ours_or_jax or _PACKAGE_FOLDERS.isdisjoint(path.parts)


def explain(doing: str, error: BaseException) -> str:
    """Says that `doing` failed, where in the user's code, and with what."""
    place = culprit(error)
    text = error.msg if isinstance(error, SyntaxError) else str(error).strip().split("\n\n")[0]
    return f"{doing} failed{place and ' at '}{place}: {type(error).__name__}{text and ': '}{text}"


def read_source(path: Path, setting: str) -> bytes:
    """Returns the bytes of the Python file that a setting names."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        siblings = sorted(sibling.name for sibling in path.parent.glob("*.py"))
        hint = suggest(path.name, siblings) if siblings else "Check the path."
        raise UsageError(f"{setting}: the file {path.absolute()} does not exist. {hint}") from None
    except OSError as error:
        raise UsageError(f"{setting}: the file {path} cannot be read: {error.strerror}.") from None


def _import_file(path: Path, source: bytes) -> ModuleType:
    """Runs a file as a module, once for each version of its text. It can import its siblings."""
    path = path.resolve()
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():  # for relative imports
        root, packages = root.parent, [root.name, *packages]
    # A name of its own, so that a file called `random.py` or `env.py` replaces no other module.
    name = ".".join([*packages, _BY_PATH + hashlib.sha256(bytes(path) + source).hexdigest()[:16]])
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    with _importing(str(path), [path.parent, root, Path.cwd()]):
        # Not the spec's loader: its bytecode cache misses an edit made within the same second.
        code = compile(source, path, "exec", dont_inherit=True)
        return _execute(spec, lambda module: exec(code, vars(module)))


def find_module(name: str) -> ModuleSpec:
    """Locates `pkg.mod` without running it, among installed packages and in the working directory."""
    with _importing(name, [Path.cwd()]):
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the package is there, but something that it imports is not
            spec = None
    if spec is None:
        raise UsageError(
            f"There is no module {name}, installed or in {Path.cwd()}. "
            "Install it, or name its file, as in path/file.py:Name."
        )
    return spec


def import_module(name: str) -> ModuleType:
    """Imports `pkg.mod`. Unlike `import`, it keeps a module that was stopped on its way to training."""
    if name in sys.modules:
        return sys.modules[name]
    spec = find_module(name)
    if name in sys.modules:  # its package imported it
        return sys.modules[name]
    with _importing(name, [Path.cwd()]):
        assert spec.loader
        module = _execute(spec, spec.loader.exec_module)
    package, _, child = name.rpartition(".")
    if package:
        setattr(sys.modules[package], child, module)
    return module


@contextlib.contextmanager
def without_init(package: str) -> Iterator[None]:
    """Lets the block import modules of a package without running its `__init__`.

    Afterwards Python has forgotten them, so that a later import of the package is an ordinary one.
    """
    if package in sys.modules or not (spec := importlib.util.find_spec(package)):
        yield
        return
    sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


def _execute(spec: ModuleSpec, run: Callable[[ModuleType], object]) -> ModuleType:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        run(module)
    except _StopImport:
        setattr(module, _STOPPED, True)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


@contextlib.contextmanager
def _importing(what: str, folders: list[Path]) -> Iterator[None]:
    """Puts `folders` first on the import path, arms `stop_if_importing`, and words any failure."""
    entries = list(dict.fromkeys(map(str, folders)))
    sys.path[:0] = entries
    importlib.invalidate_caches()
    before = getattr(_this_thread, "importing", False)
    _this_thread.importing = True
    try:
        with opened.watching(_opened_on_import.setdefault(what, opened.OpenedFiles())):
            yield
    except _StopImport as stop:
        raise UsageError(
            f"Importing {what} starts training at {culprit(stop)}. "
            'Put that under `if __name__ == "__main__":`.'
        ) from None
    except SystemExit as error:
        raise UsageError(
            f"{explain(f'Importing {what}', error)}. "
            'Put what the script does, such as parsing arguments, under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise UsageError(explain(f"Importing {what}", error)) from error
    finally:
        _this_thread.importing = before
        # The env's methods may import siblings later. Last on the path, those shadow nothing else.
        for entry in entries:
            if entry in sys.path:
                sys.path.remove(entry)
            if entry not in sys.path:
                sys.path.append(entry)


def without_directory(address: str) -> str:
    """Returns `path/file.py:Name` as `file.py:Name`, and any other address as it is."""
    match = re.fullmatch(r"(.+\.py)(:[^:/\\]*)?", address)
    return PureWindowsPath(match[1]).name + (match[2] or "") if match else address  # it splits at / too


def require_extra(needed_by: str, extra: str, *modules: str) -> None:
    """Raises UsageError, with the command that installs the extra, unless all of its `modules` are there."""
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(
            f"{needed_by} needs a package that is not installed. Run: pip install 'ppo-jax[{extra}]'"
        )
