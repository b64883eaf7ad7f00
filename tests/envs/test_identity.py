"""A run belongs to its task: these tests change tasks in ways that matter, and in ways that do not.

Envs are really opened, and runs really written, though not by orbax. The learning is the fake program's.
"""

import ast
import dataclasses
import json
import linecache
import os
import random
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax.config.values import merged
from ppo_jax.envs.digest import digest_tree
from ppo_jax.envs.identity import contents, scripts
from ppo_jax.run.directory import RunDirectory
from ppo_jax.sweeps import command
from ppo_jax.training import builder
from ppo_jax.utils import imports
from tests.training import fake, small
from tests.training.small import BATCH

GAME = '''
import glob, os
import gymnasium as gym, numpy as np
import rules

SCALE = float(open("scale.txt").read())

class Game(gym.Env):
    """The goal is too far away for the first steps to reach."""
    observation_space, action_space = gym.spaces.Box(-999, 999, (4,)), gym.spaces.Discrete(2)

    def __init__(self, levels="levels", token=None):
        self.levels = [open(file).read() for file in sorted(glob.glob(f"{levels}/*"))]
        open(".env").read()
        # BUILT

    def reset(self, *, seed=None, options=None):
        self.x = np.random.randint(3)
        return np.full(4, self.x, "f"), {}

    def step(self, action):
        self.x += action
        # STEPPED
        return np.full(4, self.x, "f"), rules.pay(self.x), False, False, {}

def vector():
    return gym.vector.SyncVectorEnv([Game] * 8)
'''
RULES = """
import os
def pay(x):
    if x > 500:
        from late.bonus import bonus
        return bonus(x) + 10
    return float(os.environ.get("GAME_PAY", 0))
"""
FILES = {
    "game.py": GAME,
    "rules.py": RULES,
    "late/bonus.py": "from .rate import RATE\nbonus = lambda x: x * RATE",
    "late/rate.py": "RATE = 13",
    "wrap.py": "import gymnasium as gym\nclass Same(gym.Wrapper):\n    size = 1\n",
    "unrelated.py": "x = 1",
    "scale.txt": "1.5",
    "levels/a.csv": "1,2,3",
    "levels/b.csv": "4,5,6",
    ".env": "TOKEN=1",
    "own.py": "from weight import WEIGHT\ndef term(batch):\n    return WEIGHT * batch.obs[:, 0]\n",
    "weight.py": "WEIGHT = float(open('weight.txt').read()) * 2",
    "weight.txt": "3",
}
GAME_ENV = {"env": {"id": "game.py:Game", "workers": 0, "wrappers": ["wrap.py:Same"]}}
ONLY_ONCE = {"env": {"id": "game.py:Game", "exclusive": True, "num_envs": 1}, "ppo": {"rollout_steps": BATCH}}
VECTOR = {"env": {"id": "game.py:vector", "max_episode_steps": None}}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.fixture
def start(tmp_path, monkeypatch, quick_checkpoints):
    """Enters a project, and returns a function that runs a command there as a new process would."""
    setup, state = fake._real("CartPole-v1")
    clock, import_path = fake.Clock(), list(sys.path)
    monkeypatch.setattr(builder, "build_training", lambda env, *_: dataclasses.replace(setup, env=env))
    monkeypatch.setattr(
        builder, "make_program", lambda _: fake.Program(setup.ppo.metric_columns(), state, clock)
    )
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write(FILES)

    def forget_imports():
        for name, module in list(sys.modules.items()):
            if name in ("late", "arena.envs") or str(tmp_path) in str(
                getattr(module, "__dict__", {}).get("__file__")
            ):
                del sys.modules[name]
        imports._opened_on_import.clear()
        sys.path[:] = import_path

    def run_command(settings=GAME_ENV, run_dir=None, env=None, finish=False, **options):
        forget_imports()
        quick = {"total_steps": 2 * BATCH, "eval": {"enabled": False}, "logging": {"tensorboard": False}}
        config = small.config(**merged(quick, settings))
        options.setdefault("stop_at_step", None if finish else 1)
        return pj.Trainer(env, config, run_dir, **options).run()

    yield run_command
    forget_imports()


def is_continued(first, second):
    """Whether the second start has finished the run of the first."""
    restarts = small.record(second.run_dir)["restarts"]
    return (second.run_dir, second.status, len(restarts)) == (first.run_dir, "finished", 1)


def test_a_change_in_any_module_or_file_is_another_task_and_is_named(start):
    run = start().run_dir
    before = small.contents(run)
    for name, old, new in [
        ("rules.py", "+ 10", "+ 100"),
        ("late/rate.py", "13", "14"),
        ("wrap.py", "1", "2"),
        ("scale.txt", "1.5", "2.5"),
        ("levels/b.csv", "6", "7"),
    ]:
        edit(name, old, new)
        with pytest.raises(
            pj.UsageError, match=rf"not the one .*\n  the file {name}: .*\nPass --allow-changes"
        ):
            start(run_dir=run)
        write(FILES)
    assert small.contents(run) == before


@pytest.mark.parametrize("settings", [GAME_ENV, ONLY_ONCE, VECTOR], ids=["single", "exclusive", "vector"])
def test_a_file_that_is_added_or_removed_gets_a_new_directory_and_each_task_finds_its_own(start, settings):
    first = start(settings)
    write({"levels/c.csv": "7"})
    assert start(settings, finish=True).run_dir == Path(f"{first.run_dir}-2")
    os.remove("levels/c.csv")
    os.remove("levels/b.csv")
    with pytest.raises(pj.UsageError, match=r"the file levels/b.csv: \S+ -> null"):
        start(settings, first.run_dir, finish=True)
    write(FILES)
    assert is_continued(first, start(settings, finish=True))


def test_comments_other_files_logins_and_a_move_are_no_change(start, monkeypatch, capsys):
    first = start(run_dir="run")
    edit("game.py", "        self.x += action", "\n        # moves on\n        self.x += (\n action)")
    edit("game.py", "The goal is", "Its goal is")
    edit("late/rate.py", "= 13", "=(13)  # a prime")
    write({"unrelated.py": "x = 2", ".env": "TOKEN=2"})
    monkeypatch.chdir(shutil.move(Path.cwd(), Path.cwd().with_name("moved")))
    assert is_continued(first, start(run_dir="run", finish=True))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("settings", [GAME_ENV, VECTOR], ids=["single", "vector"])
def test_what_no_file_shows_the_first_steps_do(start, settings, monkeypatch):
    start(settings, "run")
    monkeypatch.setenv("GAME_PAY", "2")
    with pytest.raises(pj.UsageError, match=r"the reward at step 1 after reset\(seed=0\): 0.0 -> "):
        start(settings, "run")


def test_other_spaces_are_another_task_and_allowing_them_drops_the_best(start, monkeypatch):
    edit("game.py", "-999, 999", "-999, int(os.environ.get('GAME_HIGH', 999))")
    settings = ONLY_ONCE | {"eval": {"enabled": True, "every_steps": BATCH}}
    start(settings, "run")
    monkeypatch.setenv("GAME_HIGH", "2000")
    with pytest.raises(pj.UsageError, match=r"the observation space of agent: .*999.* -> .*2000"):
        start(settings, "run", finish=True)
    start(settings, "run", finish=True, allow_changes=True)
    assert [x.score for x in RunDirectory.open("run").checkpoints()] == [None, 86]


@pytest.mark.parametrize(
    "code",
    [
        'open("log.txt", "a").write("built"); open("log.txt").read()',
        'os.path.exists("cache") and open("cache").read(); open("new", "w").write(str(os.urandom(4))); '
        'os.replace("new", "cache")',
        'file = open("scale.txt", "r+"); file.read(); file.write("1"); file.close()',
        'open(f"pool/{os.urandom(1)[0] % 200}").read()',
        "self.noise = np.random.default_rng().random(); self.step = lambda a: (np.zeros(4, 'f'), self.noise, "
        "False, False, {})",
    ],
    ids=["log", "cache", "in place", "a file at random", "unseeded"],
)
def test_what_an_env_writes_or_leaves_to_chance_is_no_change(start, code):
    write({f"pool/{index}": str(index) for index in range(200)})
    edit("game.py", "# BUILT", code)
    results = [start(GAME_ENV | {"total_steps": 3 * BATCH}, stop_at_step=n * BATCH) for n in (1, 2, 3)]
    assert len({result.run_dir for result in results}) == 1


def test_a_cache_that_is_made_again_on_another_machine_is_no_change_but_its_source_is(start):
    cached = (
        'open("cache").read() if os.path.exists("cache") else open("cache", "w").write(open("raw").read())'
    )
    edit("game.py", "# BUILT", cached)
    write({"raw": "1", "cache": "1"})
    first = start()
    os.remove("cache")
    assert start(run_dir="other") and start().run_dir == first.run_dir
    write({"raw": "2"})
    with pytest.raises(pj.UsageError, match="the file raw"):
        start(run_dir="other")


def test_a_file_that_a_worker_writes_late_in_training_is_no_change(start, monkeypatch):
    edit("game.py", "# BUILT", 'open("record.txt").read()')
    edit("game.py", "# STEPPED", 'self.x == 30 and open("record.txt", "w").write("30")')
    write({"record.txt": "0"})
    make_program = builder.make_program

    def playing(setup):
        program = make_program(setup)

        def load(starts):
            type(program).load(program, starts)
            setup.env.launch(2)
            setup.env.reset(0)
            for _ in range(30):
                setup.env.buffers["agent"].actions["action"][:] = 1
                setup.env.step()

        program.load = load
        return program

    with monkeypatch.context() as patched:
        patched.setattr(builder, "make_program", playing)
        first = start(settings := merged(GAME_ENV, {"env": {"workers": 1}}))
    assert Path("record.txt").read_text() == "30" and is_continued(first, start(settings, finish=True))


def test_a_finished_run_is_the_answer_only_where_its_task_is_known(start, capsys):
    first = start(finish=True)
    assert start(finish=True).run_dir == Path(f"{first.run_dir}-2")
    assert f"add --run-dir {first.run_dir}\n" in capsys.readouterr().out
    for settings, run_dir in [
        (GAME_ENV, first.run_dir),
        ({"env": {"id": "gymnasium:CartPole-v1"}}, None),
        ({}, None),
    ]:
        assert start(settings, run_dir, finish=True).run_dir == start(settings, run_dir, finish=True).run_dir
        assert "already finished" in capsys.readouterr().out


def test_a_trainer_remembers_where_it_has_finished(start):
    trainer = pj.Trainer(None, small.config(**GAME_ENV, total_steps=BATCH))
    assert trainer.run_dir == trainer.run().run_dir == trainer.run_dir


def test_a_mirror_does_not_hand_over_a_finished_run_of_an_unknown_task(start):
    settings = GAME_ENV | {"checkpoint": {"mirror": "../mirror"}}
    first = start(settings)
    shutil.rmtree("runs")
    assert is_continued(first, start(settings, finish=True))
    shutil.rmtree("runs")
    with pytest.raises(pj.UsageError, match=r"mirror .* is finished.*--run-dir runs/.*checkpoint.mirror"):
        start(settings, finish=True)
    assert start(settings, first.run_dir, finish=True).step == 2 * BATCH


@pytest.mark.parametrize(
    "settings",
    [
        {"rewards": {"bonus": {"source": "own.py:term"}}},
        {"losses": {"own.py:term": {}}},
        {"network": {"module": "own.py:term"}},
        {"behaviors": {"agent": {"ppo": {"optimizer": "own.py:term"}}}},
    ],
    ids=["reward", "loss", "network", "optimizer"],
)
def test_the_code_of_all_that_learns_counts(start, settings):
    first = start(settings, finish=True)
    assert start(settings).run_dir == first.run_dir
    for name, old, new in [("own.py", ":, 0", ":, 1"), ("weight.py", "2", "4"), ("weight.txt", "3", "5")]:
        edit(name, old, new)
        with pytest.raises(pj.UsageError, match=f"the file {name}"):
            start(settings, first.run_dir)
        write(FILES)


def test_another_file_of_the_same_name_is_another_task(start):
    write({"a/bonus.py": "def f(batch): return 1", "b/bonus.py": "def f(batch): return 2"})
    write({"c/bonus.py": "def f(batch):\n    return 1"})
    a, b, c = (start({"rewards": {"x": {"source": f"{x}/bonus.py:f"}}}, finish=True).run_dir for x in "abc")
    assert a == c != b


def test_a_reward_that_is_an_object_or_reads_a_changed_file_is_not_taken_for_the_old_one(start, monkeypatch):
    as_object = {"rewards": {"x": {"source": lambda batch: 1}}}
    assert start(as_object, finish=True).run_dir != start(as_object).run_dir
    build_training = builder.build_training
    monkeypatch.setattr(
        builder, "build_training", lambda *x: Path("scale.txt").read_text() and build_training(*x)
    )
    first = start(settings := {"rewards": {"x": {"source": "own.py:term"}}}, finish=True)
    assert start(settings).run_dir == first.run_dir
    write({"scale.txt": "2"})
    assert start(settings).run_dir != first.run_dir


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_an_installed_envs_module_counts_also_behind_a_function_of_the_users(start, tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    installed = {
        "arena/__init__.py": "from .envs.game import Game, gym\ngym.register('Arena-v0', 'arena:Game')",
        "arena/envs/game.py": GAME.replace(
            "import rules", "from arena import rules\nfrom .sizes import SIZE"
        ),
        "arena/envs/sizes.py": "SIZE = 1",
        "arena/rules.py": RULES,
    }
    write({packages / name: text for name, text in installed.items()})
    write({"mine.py": "import gymnasium as gym\ndef make(): return gym.make('arena:Arena-v0')"})
    monkeypatch.setattr(gym.envs.registration, "registry", registry := dict(gym.registry))
    monkeypatch.setattr(gym, "registry", registry)
    monkeypatch.setattr(
        imports,
        "_importing",
        lambda what, folders, inner=imports._importing: inner(what, [*folders, packages]),
    )
    for index, env_id in enumerate(["arena:Game", "gymnasium:arena:Arena-v0", "mine.py:make"]):
        start(settings := {"env": {"id": env_id, "workers": 0}}, f"run-{index}")
        for name in ("arena/envs/game.py", "arena/envs/sizes.py", "arena/rules.py"):
            write({packages / name: f"{installed[name]}\nPAY = 5"})
            with pytest.raises(pj.UsageError, match=f"the file {name}"):
                start(settings, f"run-{index}")
            write({packages / name: installed[name]})


def test_two_vector_envs_that_the_user_made_are_two_tasks(start):
    def vector(name):
        return gym.vector.SyncVectorEnv([lambda: gym.make(name)] * 8)

    settings = {"env": {"max_episode_steps": None}}
    with pytest.warns(DeprecationWarning, match="out of date"):
        first = start(settings, env=vector("CartPole-v0"))
        assert start(settings, env=vector("CartPole-v1")).run_dir != first.run_dir
        assert is_continued(first, start(settings, env=vector("CartPole-v0"), finish=True))


def test_a_vector_env_that_exists_once_is_not_closed_by_a_trial(start):
    envs = gym.make_vec("CartPole-v1", 8, "sync")
    closed_in_training = []

    class Look(pj.Callback):
        def on_start(self, *_):
            closed_in_training.append(envs.closed)

    start({"env": {"max_episode_steps": None}}, env=lambda: envs, callbacks=[Look()])
    assert closed_in_training == [False]


@pytest.fixture
def games(start, monkeypatch):
    """Returns a function that trains in a game, which is not launched."""
    setup, _ = fake._real("CartPole-v1")
    env = dataclasses.replace(setup.env, info=dataclasses.replace(setup.env.info, can_copy=False))
    monkeypatch.setattr(builder, "open_run_env", lambda *_: env)
    return lambda env_id, *args, **options: start({"env": {"id": env_id}}, *args, **options)


UNITY = ["Game.x86_64", "Game_Data/level0", "Game_Data/Managed/Assembly-CSharp.dll", "GameAssembly.so"]
UNITY += ["Game_Data/StreamingAssets/rules.json"]
APP = ["Game.app/Contents/MacOS/Game", "Game.app/Contents/Resources/Data/level0"]


@pytest.mark.parametrize(
    ("env_id", "built", "written"),
    [
        ("unity:{}/Game.x86_64", UNITY, ["Game_Data/ML-Agents/Timers/Scene_timers.json", "Player.log"]),
        ("unity:{}/Game.app", APP, ["Game.app/Contents/ML-Agents/Timers/Scene_timers.json"]),
        ("godot:{}/Game.x86_64", ["Game.x86_64", "Game.pck"], ["Game.log"]),
        ("godot:{}", ["project.godot", "scenes/ball.gd"], [".godot/cache.res", "policy.onnx"]),
    ],
    ids=["unity", "app", "godot", "project"],
)
def test_a_game_is_known_by_its_build(games, env_id, built, written):
    write({f"{version}/x/{name}": name for version in ("v1", "v2") for name in built})
    first = games(env_id.format("v1/x"))
    for name in built:
        write({f"v2/x/{name}": "rebuilt"})
        with pytest.raises(pj.UsageError, match=f"the file v./x/{name}"):
            games(env_id.format("v2/x"), first.run_dir)
        write({f"v2/x/{name}": name})
    write({f"v1/x/{built[-1]}": "rebuilt"})
    assert games(env_id.format("v1/x")).run_dir != first.run_dir
    write({f"v2/x/{name}": "by the game" for name in written})
    assert is_continued(first, games(env_id.format("v2/x"), finish=True))


def test_an_editor_keeps_its_unfinished_run_and_never_gets_a_finished_one(games):
    first = games("unity:editor")
    assert is_continued(first, games("unity:editor", finish=True))
    assert games("unity:editor").run_dir != first.run_dir


class Bandit(pj.Env):
    observation_space, action_space = gym.spaces.Box(-9.0, 9.0, (4,)), gym.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, key, params):
        return jnp.zeros(4), pj.TimeStep(obs=jnp.zeros(4))

    def step(self, key, state, action, params):
        return state, pj.TimeStep(obs=state, reward=self.pay(action), terminated=True)


def table(value, rest=0.0):
    values = np.where(np.arange(5000) == 77, value, rest)
    return Bandit(jax.jit(lambda action: jnp.asarray(values)[action]))


def keyed(seed):
    key = jax.random.key(seed)
    return Bandit(lambda action: jax.random.uniform(key))


@pytest.mark.parametrize(
    "make",
    [lambda x: Bandit(lambda action: 1.0 * x * action), table, keyed, lambda x: table(x / 1000, rest=1000.0)],
    ids=["number", "array", "key", "below rounding"],
)
def test_a_jax_env_is_known_by_its_trace(start, make):
    first, same, other = (start({}, env=make(x), finish=True).run_dir for x in (1, 1, 2))
    assert first == same != other


def test_a_trace_that_calls_python_or_is_of_another_jax_continues_a_run_but_is_no_proof(start, monkeypatch):
    calling = Bandit(lambda action: jax.pure_callback(np.float32, jnp.zeros(()), action))
    first = start({}, env=calling)
    assert is_continued(first, start({}, env=calling, finish=True))
    assert start({}, env=calling).run_dir != first.run_dir
    first = start({"seed": 1}, env=table(1), finish=True)
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert start({"seed": 1}, env=table(1)).run_dir != first.run_dir


def test_a_class_from_a_notebook_counts_with_the_functions_that_it_calls(start, monkeypatch):
    def notebook(late_pay):
        scope = {"__name__": "a_notebook"}
        for index, cell in enumerate([f"def pay(x): return {late_pay} * (x > 500)", GAME]):
            cell = cell.replace("import rules", "").replace("rules.", "")
            monkeypatch.setitem(linecache.cache, f"<cell {index}>", (1, None, cell.splitlines(True), "cell"))
            exec(compile(cell, f"<cell {index}>", "exec"), scope)
        return scope["Game"]

    first = start({}, "run", notebook(1.0))
    with pytest.raises(pj.UsageError, match="pay in the notebook"):
        start({}, "run", notebook(2.0))
    assert is_continued(first, start({}, "run", notebook(1.0), finish=True))


SCRIPT = """
import ppo_jax as pj, plots
from rules import bonus
STEPS, PAY, OPTIONS = 1e6, 1, {}
SIZE = 3
OPTIONS.update(wind=4)
TOTAL = 2e6
class Env:
    def step(self): return PAY + bonus(SIZE)
def main():
    gravity = 5
    config = pj.Config(total_steps=TOTAL, losses={"x": {"source": lambda batch: 6}})
    result = pj.Trainer(lambda: Env(gravity, 7, **OPTIONS), config, "runs/a", time_limit=8).run()
    plots.show(result, 9)
"""


@pytest.mark.parametrize(
    ("old", "counts"),
    [
        *((text, True) for text in ("rules", "3", "4", "5", ": 6", "7")),
        *((x, False) for x in ("2e6", "runs/a", "8", "9")),
    ],
)
def test_in_a_script_that_trains_the_command_is_not_the_task(old, counts):
    before, after = (scripts.task_part(ast.parse(x)) for x in (SCRIPT, SCRIPT.replace(old, f"{old}1")))
    assert (digest_tree(before) != digest_tree(after)) == counts


def test_any_module_can_be_split_as_a_script():
    for path in random.Random(0).sample(sorted(Path(pj.__file__).parent.rglob("*.py")), 15):
        tree = ast.parse(path.read_text())
        command = ast.parse("pj.Trainer(None, pj.Config(total_steps=1)).run()").body
        with_command = scripts.task_part(ast.Module(tree.body + command, []))
        assert digest_tree(with_command) == digest_tree(scripts.task_part(tree))
        assert not scripts.starts_training(with_command)


def test_the_record_holds_no_text_of_a_file_or_of_a_variable(start, monkeypatch):
    write({"s3cret/a.csv": "hunter2"})
    edit("game.py", "# BUILT", 'open(os.environ["LEVELS"] + "/a.csv").read(); open("s3cret.log", "w")')
    monkeypatch.setenv("LEVELS", "s3cret")
    start(settings := merged(GAME_ENV, {"env": {"kwargs": {"token": "${LEVELS}"}}}), "run")
    stored = b"".join(
        data for name, data in small.contents(Path("run")).items() if name.endswith((".json", ".txt"))
    )
    assert b"${LEVELS} #" in stored and b"s3cret" not in stored and b"hunter2" not in stored
    write({"s3cret/a.csv": "other"})
    with pytest.raises(pj.UsageError, match=r"the file \$\{LEVELS\}"):
        start(settings, "run")


def test_many_files_are_stored_by_their_folder(start, monkeypatch):
    monkeypatch.setattr(contents, "MAX_FILES", 8)
    write({f"levels/{index}": str(index) for index in range(20)})
    first = start(run_dir="run")
    assert [name for name in small.record(first.run_dir)["task"]["files"] if "levels" in name] == ["levels"]
    assert start(run_dir="run").step == BATCH
    write({"levels/7": "other"})
    with pytest.raises(pj.UsageError, match="the file levels"):
        start(run_dir="run")


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(contents, "_CHUNK_BYTES", 2**18)
    (path := tmp_path / "large").write_bytes(bytes(2**21))
    first, times = contents.file_digest(path), path.stat()
    with monkeypatch.context() as patched:
        patched.setattr(contents, "_large_digest", None)
        assert contents.file_digest(path) == first
    with path.open("r+b") as file:
        file.seek(2**20 + 5)
        file.write(b"x")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert contents.file_digest(path) != first


def test_fine_tunes_of_two_parents_are_two_runs(start):
    for parent, steps in [("a/parent", 1), ("b/parent", 2)]:
        start({"total_steps": steps * BATCH}, parent, finish=True)
    mirrored = {"checkpoint": {"mirror": "mirror"}}
    first = start(mirrored, init_from="a/parent/checkpoints/latest")
    with pytest.raises(pj.UsageError, match="holds another run"):
        start(mirrored, init_from="b/parent/checkpoints/latest")
    with pytest.raises(pj.UsageError, match="starts from another checkpoint"):
        start(mirrored, first.run_dir, init_from="b/parent")

    start({"total_steps": 3 * BATCH}, "a/parent", finish=True)  # a parent that trains on is the same parent
    shutil.rmtree("runs")
    assert is_continued(first, start(mirrored, init_from="a/parent/checkpoints/latest", finish=True))
    assert start({}, init_from="a/parent/checkpoints/latest").run_dir != first.run_dir


def test_a_sweep_of_another_task_gets_another_folder(start, monkeypatch):
    def train_each(runs, *_, **options):
        return [start({"seed": x.seed} | GAME_ENV, path, finish=finishes) for path, x in runs.items()]

    def sweep():
        def load(overrides):
            return small.config(**GAME_ENV, seed=int(overrides[-1][5:]) if overrides else 0)

        args = type(
            "Args", (), dict(seeds=1, run_dir=None, init_from=None, allow_changes=False, stop_at_step=None)
        )
        return command.run(args, load, [], None, lambda: None)[0].run_dir.parent.name.partition("-seeds")[2]

    monkeypatch.setattr("ppo_jax.sweeps.together.train_together", train_each)
    monkeypatch.setattr(command.ranking, "picture", lambda entries: b"")
    finishes = False
    assert sweep() == sweep() == ""
    write({"levels/a.csv": "other"})
    finishes = True
    assert [sweep(), sweep()] == ["-2", "-3"]


def test_a_run_of_the_release_is_continued_by_what_it_stored_and_is_no_proof(start, capsys, monkeypatch):
    def as_of_the_release(run):
        record = small.record(run)
        rows = [row for episode in record.pop("task")["steps"]["episodes"] for row in episode]
        versions = {"steps": f"numpy {np.__version__}, gymnasium {gym.__version__}"}
        identity = {"versions": versions, "steps": rows, "program": None, "values": {"PIN": 4711}}
        code = digest_tree(ast.parse(GAME))
        (run / "run.json").write_text(json.dumps(record | {"env_identity": identity, "env_code": code}))

    as_of_the_release(run := (first := start()).run_dir)
    with monkeypatch.context() as patched, pytest.raises(pj.UsageError, match="the reward at step 1"):
        patched.setenv("GAME_PAY", "1")
        start(run_dir=run)
    edit("game.py", "+= action", "+= action + (self.x > 500)")
    with pytest.raises(pj.UsageError, match=r"the code of game\.py:Game"):
        start(run_dir=run)
    write(FILES)
    assert is_continued(first, start(finish=True)) and "before runs stored all" in capsys.readouterr().err
    assert "rules.py" in small.record(run)["task"]["files"] and "4711" not in (run / "run.json").read_text()
