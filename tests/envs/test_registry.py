import importlib
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

from ppo_jax import UsageError
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.joint_agent import as_single_agent
from ppo_jax.envs.registry import env_name, make_env
from ppo_jax.envs.source import EnvSource, code_digest, describe_env
from ppo_jax.utils import imports

MAZE = """\
import ppo_jax as pj

class Maze(pj.Env):
    default_params = {"speed": 1.0}
    def __init__(self, size=3, *, walls=None):
        self.size, self.walls, self.step_length = size, walls, 1 / size
    def reset(self, key, params): ...
    def step(self, key, state, action, params): ...

def big(size): return Maze(10 * size)
"""
TRAINS = "from ppo_jax.utils.imports import stop_if_importing as train\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    write("maze.py", MAZE)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def make(id, **kwargs):
    return make_env(EnvConfig(id=id, kwargs=kwargs))


def refusal(id, **kwargs):
    with pytest.raises(UsageError) as error:
        make(id, **kwargs)
    return str(error.value)


@pytest.mark.parametrize("id", BUILT_IN)
def test_built_ins_go_by_their_ids(id):
    assert describe_env(make(id)) == (id, {})
    assert (env_name(id), code_digest(id)) == (id, None)


@pytest.mark.parametrize(
    ("id", "size"),
    [
        ("maze.py:Maze", 2),
        ("maze.py:big", 20),
        ("maze:Maze", 2),
        ("a.b:big", 20),
        ("C:/my envs/m.py:Maze", 2),
    ],
)
def test_files_and_modules_load_with_kwargs(id, size):
    write("a/b.py", MAZE)
    if id.startswith("C:"):
        if sys.platform == "win32":
            pytest.skip("C: is a real drive here")
        write("C:/my envs/m.py", MAZE)
    assert make(id, size=2).size == size


def test_a_file_imports_its_siblings_also_later():
    write("far/early.py", "A = 4")
    write("far/late.py", "B = 5")
    write("far/m.py", MAZE + "import early\ndef f():\n    import late\n    return Maze(early.A * late.B)")
    assert make("far/m.py:f").size == 20


def test_a_file_in_a_package_imports_relatively_and_absolutely():
    write("src/game/__init__.py", "")
    write("src/game/rules.py", "A, B = 4, 5")
    write("src/game/m.py", MAZE + "from .rules import A\nfrom game.rules import B\nf = lambda: Maze(A * B)")
    assert make("src/game/m.py:f").size == 20


def test_a_file_runs_once_until_it_is_edited():
    assert type(make("maze.py:Maze")) is type(make("./maze.py:Maze"))
    write("maze.py", MAZE.replace("size=3", "size=4"))
    assert make("maze.py:Maze").size == 4


@pytest.mark.parametrize(
    ("id", "kwargs", "words"),
    [
        (None, {}, "env.id is not set"),
        ("cartpole", {}, "Did you mean CartPole-v1?"),
        ("Pong", {}, "The choices are: CartPole-v1"),
        ("CartPole-v1", {"gravity": 1}, "set env.params.gravity"),
        ("CartPole-v1", {"x": 1}, "It takes none"),
        ("mase.py:Maze", {}, "Did you mean maze.py?"),
        ("nowhere/maze.py:Maze", {}, "does not exist"),
        ("maze.py", {}, "as in maze.py:Maze"),
        ("maze.py:Mace", {}, "Did you mean Maze?"),
        ("maze.py:pj", {}, "is an instance of module"),
        ("maze.py:pj.Env", {}, "does not define reset or step"),
        ("maze.py:Maze", {"sise": 1}, "Did you mean size?"),
        ("maze.py:big", {}, "Set env.kwargs.size"),
        ("maze.py:Maze", {"size": 0}, "maze.py:6 (`self.size"),
        ("no_such.module:Maze", {}, "There is no module no_such.module"),
    ],
)
def test_bad_ids_and_kwargs(id, kwargs, words):
    assert words in refusal(id, **kwargs)


@pytest.mark.parametrize("id", ["bad.py:Maze", "bad:Maze"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import json; json.loads('[')", "JSONDecodeError: Expecting value"),
        ("import not_installed", "No module named 'not_installed'"),
        ("def f(:", "SyntaxError"),
        ("raise SystemExit(3)", "__main__"),
    ],
)
def test_a_failing_import_gives_the_users_line(id, line, words):
    write("bad.py", f"\n{line}\n")
    for _ in range(2):  # no half-made module is left behind
        message = refusal(id)
        assert f"{Path('bad.py').resolve()}:2" in message
        assert words in message


@pytest.mark.parametrize("place", ["script.py", "script"])
def test_an_unguarded_script_stops_where_it_would_train(place):
    training = "try:\n    train()\nexcept Exception:\n    pass\nopen('trained', 'w')\nLate = Maze\n"
    write("script.py", MAZE + TRAINS + training)
    assert make(f"{place}:Maze").size == 3
    assert "starts training before it defines Late" in refusal(f"{place}:Late")
    assert not Path("trained").exists()
    imports.stop_if_importing()  # the import is over, so this returns


def test_a_package_that_trains_on_import_is_refused():
    write("eager/__init__.py", TRAINS + "train()")
    write("eager/m.py", MAZE)
    assert "__init__.py:2" in refusal("eager.m:Maze")


def test_an_import_does_not_stop_training_on_another_thread(monkeypatch):
    trained = []
    thread = threading.Thread(target=lambda: trained.append(imports.stop_if_importing()))
    monkeypatch.setitem(sys.modules, "other", types.SimpleNamespace(thread=thread))
    write("script.py", MAZE + "from other import thread\nthread.start()\nthread.join()")
    make("script.py:Maze")
    assert trained == [None]


def imported(folder, name):
    sys.path.insert(0, str(Path(folder).resolve()))
    return importlib.import_module(name)


def test_an_instance_is_described_so_that_it_can_be_rebuilt():
    id, kwargs = describe_env(imported(".", "maze").Maze(np.int64(5), walls={"at": (1, 2)}))
    assert (id, kwargs) == (f"{Path('maze.py').resolve()}:Maze", {"size": 5, "walls": {"at": [1, 2]}})
    assert describe_env(make(id, **kwargs)) == (id, kwargs)


def test_an_installed_class_goes_by_its_module_and_has_no_digest():
    write("site-packages/mazes.py", MAZE)
    assert describe_env(imported("site-packages", "mazes").Maze()) == ("mazes:Maze", {})
    assert code_digest("mazes:Maze") is None


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_class_in_main_goes_by_its_file_if_it_has_one(in_notebook, monkeypatch):
    main = types.ModuleType("__main__")
    if not in_notebook:
        main.__file__ = "maze.py"
    exec(MAZE, vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert describe_env(main.Maze())[0] == (None if in_notebook else f"{Path('maze.py').resolve()}:Maze")


@pytest.mark.parametrize("walls", [np.zeros(2), [len], {1: 2}, float("inf")])
def test_arguments_that_are_not_json_leave_no_id(walls):
    assert describe_env(imported(".", "maze").Maze(2, walls=walls)) == (None, {"size": 2})


def test_a_local_class_has_no_id():
    class Local(BUILT_IN["CartPole-v1"]): ...

    assert describe_env(Local()) == (None, {})


@pytest.mark.parametrize("id", ["/a/b/m.py:E", "m.py:E", r"C:\a b\m.py:E", "C:/a.py/m.py:E"])
def test_a_name_leaves_the_directory_out(id):
    assert env_name(id) == "m.py:E"


CODE = """\
@decorated
class A(B, flag=None):
    def f(self, x: int = 0, *rest, **more) -> None:
        text = f"{x!r:>{x}} {x:{x}.{x}f} {x:.2f} {x:} {x=} {{é}}" "!" f"" + f"plain"
        match x:
            case [1, *_] | {"a": None}:
                return {**more, 1: lambda: rest[::2], 2: [y for y in rest if y], 3: (b"", 1.0, 2j, ...)}

class Empty:
    pass
"""


def digest(text):
    write("code_file.py", text)
    return code_digest("code_file.py:A")


def test_the_digest_is_the_same_on_every_python():
    assert digest(CODE) == "345711a483eb75500a2a114ed2b9156b6eef22e10f0e897ea7fc58170546ce72"
    assert code_digest("code_file:A") == digest(CODE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "  # note\n\n"),
        ("    ", "\t"),
        ('"a"', "u'a'"),
        ("x: int = 0", "\n x:int=(0x0)"),
        ("@decorated", '\ufeff"""About."""\n@decorated'),
        ("-> None:", '-> None:\n        """About."""'),
        ("pass", '"""About."""'),
    ],
)
def test_the_digest_ignores_how_code_is_written(old, new):
    assert digest(CODE.replace(old, new)) == digest(CODE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("= 0", "= 0.0"), ("= 0", "= False"), ("= 0", "= None"), ("::2", ":2"), (".2f", ".3f"), ("!r", "")],
)
def test_the_digest_follows_what_code_does(old, new):
    assert digest(CODE.replace(old, new)) != digest(CODE)


def test_the_digest_of_a_broken_file_is_a_usage_error():
    with pytest.raises(UsageError, match=r"code_file\.py:1: SyntaxError"):
        digest("def f(:")


def test_an_env_of_this_library_is_named_by_its_module_and_has_no_digest():
    assert EnvSource.of(as_single_agent).settings == {"id": "ppo_jax.envs.joint_agent:as_single_agent"}
    assert code_digest("ppo_jax.envs.classic.cartpole:CartPole") is None
