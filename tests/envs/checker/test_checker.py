import dataclasses
import inspect
import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from ppo_jax import Env, TimeStep, UsageError
from ppo_jax.envs.checker import check, quick_check
from ppo_jax.envs.checker.purity import find_impurities
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.params import resolve_params

OBS = np.zeros(2, np.float32)


def cheap_draw(key):
    """A number in [0, 1) that compiles faster than jax.random's."""
    return (jax.random.key_data(key)[0] % 100) / 100


class Correct(Env):
    observation_space = Box(-1.0, 1.0, (2,))
    action_space = Discrete(3)
    max_episode_steps = 10
    default_params = {"size": 2}

    def reset(self, key, params):
        return {"x": cheap_draw(key)}, TimeStep(OBS)

    def step(self, key, state, action, params):
        return state, TimeStep(OBS, reward=action)


def env_with(reset=None, step=None, **attributes):
    """Returns a `Correct` env with other attributes, `reset(key)` or `step(state, action, params)`."""
    if reset:
        attributes["reset"] = lambda self, key, params: reset(key)
    if step:
        attributes["step"] = lambda self, key, state, action, params: step(state, action, params)
    return type("Broken", (Correct,), attributes)()


def stepping(obs=OBS, **fields):
    return env_with(step=lambda state, action, params: (state, TimeStep(obs, **fields)))


def with_states(first, later):
    return env_with(lambda key: (first, TimeStep(OBS)), lambda *_: (later, TimeStep(OBS)))


def error_message(env):
    with pytest.raises(UsageError) as error:
        quick_check(env, resolve_params(env, {}))
    return str(error.value)


def findings(env, **options):
    return [str(finding) for finding in check(env, resolve_params(env, {}), **{"steps": 40} | options)]


class Swapped(Correct):
    def step(self, key, action, state, params): ...


class GymLike(Correct):
    def reset(self, seed=None): ...


class StoresTracer(Correct):
    def reset(self, key, params):
        self.x = cheap_draw(key)
        return 0.0, TimeStep(OBS)

    def step(self, key, state, action, params):
        return state + self.x, TimeStep(OBS)


@dataclasses.dataclass
class Unregistered:
    x: float


class Point(NamedTuple):
    x: float


MISTAKES = [
    (env_with(observation_space=None), "observation_space is missing"),
    (env_with(action_space=3), "action_space is 3, not a Gymnasium space"),
    (env_with(observation_space=Dict(name=Text(5))), "obs.name is a Text space"),
    (env_with(observation_space=Dict()), "observation_space is empty"),
    (env_with(action_space=Box(0, 3, (2,), np.int32)), "action is a Box of int32"),
    (env_with(max_episode_steps=0), "max_episode_steps is 0"),
    (env_with(max_episode_steps=1e3), "max_episode_steps is 1000.0"),
    (env_with(max_episode_steps=True), "max_episode_steps is True"),
    (env_with(dt=-1), "dt is -1"),
    (Swapped(), "Define it as step(self, key, state, action, params)"),
    (GymLike(), "reset takes (self, seed)"),
    (env_with(reset=lambda key: (OBS, {})), "reset returns a tuple of 2 in the style of Gymnasium"),
    (env_with(step=lambda *_: (OBS, 0.0, False, False, {})), "step returns a tuple of 5 in the style of Gym"),
    (env_with(step=lambda *_: None), "step returns None"),
    (env_with(reset=lambda key: TimeStep(OBS)), "a TimeStep without a state"),
    (env_with(reset=lambda key: (TimeStep(OBS), 0)), "the TimeStep before the state"),
    (stepping(np.zeros(3)), "step: obs has shape (3,), but its space has shape (2,)"),
    (stepping(np.zeros((2, 1))), "jnp.reshape(obs, (2,))"),
    (stepping({"a": OBS}), "obs is a dict with keys ['a']. Its Box space wants one array"),
    (env_with(observation_space=Dict(a=Discrete(2))), "wants a dict with keys ['a']"),
    (env_with(observation_space=Tuple([Discrete(2)] * 2)), "wants a tuple of 2"),
    (env_with(observation_space=MultiDiscrete([2, 2])), "obs is float32, but its MultiDiscrete space holds"),
    (
        env_with(observation_space=Box(0, 255, (2,), np.uint8)),
        "obs is float32, but its Box space holds uint8",
    ),
    (stepping(reward=np.ones(1)), "reward has shape (1,)"),
    (stepping(reward=None), "reward is None"),
    (stepping(terminated=np.ones(2, bool)), "terminated has shape (2,)"),
    (stepping(terminated=1.0), "terminated is float32. Make it a bool"),
    (stepping(truncated=0), "truncated is int32"),
    (stepping(metrics={"hits": OBS}), "metrics['hits'] has shape (2,)"),
    (stepping(metrics={"phase": "late"}), "metrics['phase'] is of type str"),
    (stepping(metrics=[1.0]), "metrics is a list of 1"),
    (stepping(action_mask=np.ones(2, bool)), "needs shape (3,)"),
    (stepping(action_mask=np.zeros(3)), "action_mask is float32"),
    (stepping(action_mask=np.ones(3, bool)), "step gives an action_mask but reset does not"),
    (env_with(lambda key: ({"x": 0.0}, TimeStep(OBS, action_mask=[True] * 3))), "but step does not"),
    (with_states({"x": 0}, {"x": 0.5}), "state['x'] is int32 from reset but float32 from step"),
    (with_states(Point(0.0), Point(np.zeros(1))), "state.x has shape () from reset but (1,) from step"),
    (with_states({"x": 0, "y": None}, {"x": 0, "y": 1}), "only step gives state['y']"),
    (with_states((0, 0), [0, 0]), "structure differs"),
    (with_states({"mode": "idle"}, 0), "reset: state['mode'] is of type str, not an array"),
    (with_states(0, Unregistered(0.0)), "step: state is of type Unregistered"),
    (StoresTracer(), "an earlier call stored in self"),
]


@pytest.mark.parametrize(("env", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_tracing_names_the_mistake(env, words):
    assert words in error_message(env)


BAD_LINES = [
    (lambda state, action, params: 1 if action > 0 else 0, "jnp.where(condition, a, b) or jax.lax.cond"),
    (lambda state, action, params: max(state["x"], 0), "jnp.maximum"),
    (lambda state, action, params: np.sin(state["x"]), "jnp.sin, not np.sin"),
    (lambda state, action, params: math.sin(state["x"]), "jnp.sin, not math.sin"),
    (lambda state, action, params: float(state["x"]), "float()"),
    (lambda state, action, params: [1, 2, 3][action], "jnp.asarray(table)[index]"),
    (lambda state, action, params: jnp.ones(2)[jnp.ones(2) > action], "no fixed shape"),
    (lambda state, action, params: jnp.zeros(params["size"]), "take sizes from the constructor"),
    (lambda state, action, params: params["sise"], "Did you mean size?"),
    (lambda state, action, params: 1 / 0, "ZeroDivisionError: division by zero"),
]


@pytest.mark.parametrize(("step", "words"), BAD_LINES, ids=[words for _, words in BAD_LINES])
def test_an_error_in_the_users_code_gives_its_line(step, words):
    message = error_message(env_with(step=step))
    assert f"{__file__}:{inspect.getsourcelines(step)[1]} " in message
    assert words in message


def test_all_problems_are_listed_together():
    env = env_with(step=lambda *_: ({"x": OBS}, TimeStep(0.0, reward=OBS)), max_episode_steps=-1)
    assert "has 4 problems" in error_message(env)
    assert [finding.split(":")[0] for finding in findings(env)] == ["error"] * 4


def test_quick_check_compiles_nothing(caplog):
    with jax.log_compiles():
        for make in BUILT_IN.values():
            quick_check(make(), resolve_params(make(), {}))
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text


class Elaborate(Env):
    """Much that is allowed. Any action that is masked or outside its space makes the reward NaN."""

    observation_space = Dict(
        image=Box(0, 255, (2, 2, 3), np.uint8), pair=Tuple([Discrete(3, start=-1), Box(0.0, 0.1, (2,))])
    )
    action_space = Dict(
        a=Tuple([Discrete(3, start=5), Box(2.0, np.inf, (2,))]), b=MultiDiscrete([2, 3]), c=MultiBinary(1)
    )
    max_episode_steps = 5
    mask = np.array([0, 1, 1, 1, 0, 1, 0, 1, 0, 1], bool)

    def obs(self):
        return {"image": jnp.full((2, 2, 3), 255), "pair": (-1, [0, 0.1])}

    def reset(self, key, params):
        state = {"key": key, "count": 0, "x": 0.0, "nothing": None, "empty": jnp.zeros(0)}
        return state, TimeStep(self.obs(), action_mask=self.mask)

    def step(self, key, state, action, params):
        (choice, push), b, c = action["a"], action["b"], action["c"]
        assert (choice.dtype, push.dtype, b.shape, c.shape) == (jnp.int32, jnp.float32, (2,), (1,))
        fine = (choice >= 6) & (choice <= 7) & (push >= 2).all() & (b[0] == 0) & (b[1] != 1) & (c[0] == 1)
        state = state | {"count": state["count"] + 1, "x": 1}
        over = state["count"] == 4
        reward = jnp.where(fine, jax.nn.relu(choice + b[1]), jnp.nan)
        return state, TimeStep(self.obs(), reward, over, action_mask=self.mask & ~over, metrics={"n": over})


def test_unusual_but_correct_envs_raise_no_alarm():
    assert findings(Elaborate()) == []


def test_an_env_without_a_state_raises_no_alarm():
    env = env_with(lambda key: (None, TimeStep(OBS + cheap_draw(key))))
    assert findings(env) == []


@pytest.mark.parametrize("id", BUILT_IN)
def test_built_ins_raise_no_alarm(id):
    assert findings(BUILT_IN[id](), steps=1000) == []


def test_bad_values_are_quoted():
    def reset(key):
        state = {"t": 0.0, "root": cheap_draw(key), "best": jnp.inf}
        return state, TimeStep({"cell": 4, "v": OBS}, action_mask=jnp.ones(5, bool))

    def step(state, action, params):
        t = state["t"] + 1
        obs = {"cell": 0, "v": jnp.array([jnp.where(t == 6, jnp.nan, 0), 0.3 * t])}
        mask = jnp.array([True, True, t != 2, False, False])
        state = state | {"t": t, "root": jnp.sqrt(7 - t)}
        return state, TimeStep(obs, action[0] + 1 / (5 - t), action_mask=mask)

    space = Dict(cell=Discrete(4), v=Box(-1.0, 1.0, (2,)))
    messages = findings(env_with(reset, step, observation_space=space, action_space=MultiDiscrete([2, 3])))
    assert [finding.split(". ")[0] for finding in messages] == [
        "error: action_mask allows no choice in branch 1 after step 2 of an episode",
        "error: obs.v[0] is nan after step 6 of an episode",
        "error: reward is inf after step 5 of an episode",
        "error: state['root'] is nan after step 8 of an episode",
        "error: obs.cell is 4 after reset, outside its bounds [0, 3]",
        "error: obs.v[1] is 1.2 after step 4 of an episode, outside its bounds [-1, 1]",
        "warning: state['best'] is inf after reset",
    ]


def test_an_env_that_cannot_be_learned_gets_warnings():
    env = env_with(
        lambda key: (0.0, TimeStep(OBS)),
        lambda state, action, params: (state + 1, TimeStep(OBS)),
        max_episode_steps=None,
        render=lambda self, state, params: np.zeros((4, 4, 3)),
    )
    starts = ["reset ignores its key", "No episode ended", "The reward was always 0", "Actions had no effect"]
    for finding, start in zip(findings(env), [*starts, "render returns float64"], strict=True):
        assert finding.startswith(f"warning: {start}")


def test_a_limit_from_the_settings_counts_and_a_failing_render_is_located():
    def render(self, state, params):
        assert isinstance(state["x"], np.ndarray)
        raise OSError("no display")

    (finding,) = findings(env_with(max_episode_steps=None, render=render), max_episode_steps=3)
    assert finding.startswith(f"warning: render(state, params) failed at {__file__}:")
    assert finding.endswith("OSError: no display")


class Counting(Correct):
    def reset(self, key, params):
        self.steps = 0
        return super().reset(key, params)

    def step(self, key, state, action, params):
        self.steps += 1
        return super().step(key, state, action, params)


def drawing(draw):
    return env_with(step=lambda state, action, params: (state, TimeStep(OBS + draw())))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (drawing(lambda: np.random.randint(2)), "draws from numpy.random"),
        (drawing(random.random), "draws from Python's random"),
        (drawing(lambda: np.random.default_rng().random(2)), "Two calls of step"),
    ],
)
def test_randomness_from_outside_jax_is_noticed(env, words):
    (finding,) = find_impurities(env, resolve_params(env, {}))
    assert words in finding.message


def test_changing_self_is_noticed():
    (finding,) = findings(Counting())
    assert finding.startswith("warning: reset or step changes self.steps")
