"""A run belongs to its env: these tests change envs in ways that matter, and in ways that do not."""

import json
import shutil
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax.envs.identity.compare import compare
from ppo_jax.envs.source import EnvSource
from tests.training import small

GAME = '''
import os, time
import gymnasium as gym, numpy as np
import rules

STARTED, PORT, RESETS = time.time(), 5005, []

class Game(gym.Env):
    """The goal is too far away for a short trace to reach."""
    observation_space, action_space = gym.spaces.Box(0, 999, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.log, self.port, self.born = os.path.abspath("log.txt"), PORT, time.time() - STARTED
        self.level = float(open("level.txt").read())

    def reset(self, *, seed=None, options=None):
        RESETS.append(seed)
        self.x = np.random.randint(3)
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += action
        return np.float32([self.x]), rules.pay(self.x) * self.level, False, False, {}

    def render(self):
        return None

def unrelated():
    return 1
'''
RULES = """
import os, sys, numpy as np
BONUS, JACKPOT, KIND = 10, 2000, "chosen"
def chosen(x):
    return x * 11
@np.vectorize
def vectorized(x):
    return x * 12
def pay(x):
    if x > 500:
        from late import late
        import rules
        extra = getattr(rules, KIND)(x) + vectorized(x) + float(os.environ.get("GAME_EXTRA", 0))
        return BONUS + JACKPOT + extra + late(x) + len(open("late.json").read())
    return 0.0
"""
FILES = {
    "game.py": GAME,
    "rules.py": RULES,
    "level.txt": "1.5",
    "late.json": "[77]",
    "late.py": "late = lambda x: x * 13",
}


def identity(env):
    source = EnvSource.of(env)
    return json.loads(json.dumps(source.identity(pj.Config(env=source.settings or {}), {}), allow_nan=False))


def changes(old, new):
    return [change[0] for change in compare(identity(old), identity(new)).changes]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Returns the identity of the game in a new folder, after one edit."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def identity_after(folder, old="", new=""):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        for name, text in FILES.items():
            Path(name).write_text(text.replace(old, new) if old else text)
        try:
            return identity("game.py:Game")
        finally:
            del sys.modules["rules"], sys.modules["late"]
            sys.path[:] = [entry for entry in sys.path if str(tmp_path) not in entry]

    return identity_after


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("= 10,", "= 100,", "BONUS"),
        ("2000", "5000", "JACKPOT"),
        ("* 11", "* 21", "the code of chosen"),
        ("* 12", "* 22", "the code of vectorized"),
        ("* 13", "* 23", "the code of <lambda>"),
        ("x > 500", "x > 400", "the code of pay"),
        ("1.5", "2.5", "Game.level"),
        ("self.x += action", "self.x += 2 * action", "the code of Game.step"),
        ("Discrete(2)", "Discrete(3)", "the action space"),
    ],
)
def test_a_change_in_any_module_or_file_is_named(checkout, old, new, named):
    assert named in [change[0] for change in compare(checkout("a"), checkout("b", old, new)).changes]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("        self.x += action", "\n        # moves on\n        self.x += (\n action)"),
        ("The goal is", "Its goal is"),
        ("return 1", "return 2"),
        ("return None", "return 3"),
        ("5005", "5006"),
    ],
    ids=["moved", "comment", "docstring", "unrelated", "render", "port"],
)
def test_what_leaves_the_task_alone_is_no_change(checkout, old, new):
    comparison = compare(checkout("a"), checkout("b", old, new))
    assert comparison.changes == [] and ("PORT" in [doubt[0] for doubt in comparison.doubts]) == (
        old == "5005"
    )


def test_an_environment_variable_counts_and_a_file_that_is_read_late_raises_a_doubt(checkout, monkeypatch):
    before = checkout("a")
    monkeypatch.setenv("GAME_EXTRA", "0.5")
    comparison = compare(before, checkout("b", "77", "78"))
    assert comparison.changes == [("$GAME_EXTRA", None, 0.5)]
    assert [doubt[0] for doubt in comparison.doubts] == ["the file late.json"]


@dataclass
class Arms:
    good: int
    pay: float


class JaxBandit(pj.Env):
    observation_space, action_space = gym.spaces.Box(0.0, 1.0, (1,)), gym.spaces.Discrete(2)

    def __init__(self, arms):
        self.arms = arms

    def reset(self, key, params):
        return jnp.zeros(1), pj.TimeStep(obs=jnp.zeros(1))

    def step(self, key, state, action, params):
        return state, pj.TimeStep(
            obs=state, reward=self.arms.pay * (action == self.arms.good), terminated=True
        )


class GymBandit(gym.Env):
    observation_space, action_space = JaxBandit.observation_space, JaxBandit.action_space

    def __init__(self, arms):
        self.arms = arms

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.arms.pay * float(action == self.arms.good), True, False, {}


def closure(arms):
    return lambda: GymBandit(arms)


@pytest.mark.parametrize("make", [JaxBandit, closure])
def test_an_objects_attributes_and_a_closure_count(make):
    assert changes(make(Arms(0, 1.0)), make(Arms(0, 1.0))) == []
    assert changes(make(Arms(0, 1.0)), make(Arms(0, 2.0)))[0].endswith("arms.pay")


def test_a_class_with_no_file_counts():
    def notebook(reward):
        cell = (
            f"class Cell(Base):\n def step(self, action): return self.reset()[0], {reward}, True, False, {{}}"
        )
        exec(textwrap.dedent(cell), scope := {"Base": GymBandit, "__name__": "a_notebook"})
        return lambda: scope["Cell"](Arms(0, 1.0))

    assert changes(notebook(1), notebook(1)) == []
    assert "the code of Cell.step" in changes(notebook(1), notebook("1 + (action > 5)"))


def test_what_the_code_does_not_show_the_steps_or_the_program_do(monkeypatch):
    class Outside(GymBandit):
        def step(self, action):
            return self.reset()[0], float(sys.modules["os"].getenv("pay".upper())), True, False, {}

    class JaxOutside(JaxBandit):
        def step(self, key, state, action, params):
            table = np.arange(5000.0) + (np.arange(5000) == 77) * float(
                sys.modules["os"].getenv("pay".upper())
            )
            return state, pj.TimeStep(
                obs=state, reward=jax.jit(lambda i: jnp.asarray(table * (table < 99))[i])(action)
            )

    for make, named in [
        (lambda: lambda: Outside(None), ("the reward at step 1 after reset(seed=0)", 1.0, 2.0)),
        (lambda: JaxOutside(None), ("an array that reset or step reads",)),
    ]:
        identities = []
        for pay in "112":
            monkeypatch.setenv("PAY", pay)
            identities.append(identity(make()))
        assert compare(*identities[:2]).changes == []
        assert compare(*identities[1:]).changes[0][: len(named)] == named


def test_an_env_that_ignores_its_seed_is_still_itself_and_text_is_never_stored():
    class Noisy(GymBandit):
        def reset(self, *, seed=None, options=None):
            self.coin = np.random.default_rng().integers(2)
            return np.random.default_rng().random(1, np.float32), {"token": self.arms}

        def step(self, action):
            return self.reset()[0], float(self.coin), False, False, {}

    first = identity(lambda: Noisy("s3cret"))
    assert all(compare(first, identity(lambda: Noisy("s3cret"))).changes == [] for _ in range(20))
    assert "s3cret" not in json.dumps(first)


def test_another_env_is_another_run_or_a_refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = small.config(total_steps=2 * small.BATCH, env={"id": None})

    def train(pay, *run_dir, **options):
        return pj.Trainer(JaxBandit(Arms(0, pay)), config, *run_dir, **options).run()

    first, second = train(1.0, stop_at_step=1), train(100.0)
    assert second.run_dir == Path(f"{first.run_dir}-2") and second.score > 1
    assert "arms.pay: 1.0 -> 100.0" in capsys.readouterr().out
    assert pj.Trainer(JaxBandit(Arms(0, 1.0)), config).run_dir == first.run_dir
    assert train(100.0).run_dir == second.run_dir and "already finished" in capsys.readouterr().out
    for run, pay in [(first.run_dir, 100.0), (second.run_dir, 1.0)]:
        with pytest.raises(pj.UsageError, match=r"(?s)not the one.*arms.pay.*--allow-changes"):
            train(pay, run)

    released = shutil.copytree(second.run_dir, tmp_path / "released")
    record = {key: value for key, value in small.record(released).items() if key != "env_identity"}
    (released / "run.json").write_text(json.dumps(record))
    assert train(100.0, released).status == "finished" and "did not record it" in capsys.readouterr().err

    assert train(100.0, first.run_dir, allow_changes=True).status == "finished"
    assert small.record(first.run_dir)["changes"][0]["new"] == 100.0
