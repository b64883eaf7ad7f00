import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import check_env

from ppo_jax import Env, TimeStep, UsageError, to_gymnasium

# The checker's advice on bounds is about the task. Any other warning is a failure.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*(infinity|symmetric and normalized)")


class Turnstile(Env):
    """Every kind of leaf. The choice just taken is masked for the next step."""

    observation_space = Dict(
        last=Discrete(3, start=1),
        parts=Tuple([Box(-1.0, 1.0, (), np.float64), MultiBinary(2), MultiDiscrete([4, 4])]),
        picture=Box(0, 255, (2, 2), np.uint8),
    )
    action_space = Dict(gate=Discrete(3, start=1), push=Box(-1.0, 1.0, (1,)))
    max_episode_steps = 3
    default_params = {"fare": 1.0}

    def report(self, last, push, **fields):
        parts = (push, jnp.array([True, False]), jnp.array([0, 3]))
        obs = {"last": last, "parts": parts, "picture": jnp.full((2, 2), 200, jnp.uint8)}
        return last, TimeStep(obs, action_mask=jnp.arange(1, 4) != last, **fields)

    def reset(self, key, params):
        return self.report(1 + (jax.random.key_data(key)[0] % 3).astype(jnp.int32), 0.0)

    def step(self, key, state, action, params):
        gate = action["gate"]
        return self.report(gate, action["push"][0], reward=params["fare"], metrics={"repeats": gate == state})


@pytest.fixture(scope="module")
def turnstile():
    return to_gymnasium(Turnstile(), params={"fare": 2.5})


def test_gymnasiums_checker_passes_a_built_in_env():
    check_env(to_gymnasium("Pendulum-v1", render_mode="rgb_array"))


def test_gymnasiums_checker_passes_nested_spaces_and_masks(turnstile):
    check_env(turnstile)


def test_masks_metrics_params_and_the_time_limit_come_through(turnstile):
    obs, info = turnstile.reset(seed=0)
    endings = []
    for _ in range(3):
        allowed = [gate != obs["last"] for gate in (1, 2, 3)]
        assert info["action_mask"].tolist() == turnstile.action_masks().tolist() == allowed
        gate = turnstile.action_space["gate"].sample(mask=info["action_mask"])
        obs, reward, terminated, truncated, info = turnstile.step({"gate": gate, "push": [7.0]})
        assert (obs["last"], obs["parts"][0], reward, info["repeats"]) == (gate, 1.0, 2.5, 0.0)
        endings.append((terminated, truncated))
    assert endings == [(False, False), (False, False), (False, True)]


def test_it_steps_like_gymnasiums_own_cartpole():
    ours, theirs = to_gymnasium("CartPole-v1"), gym.make("CartPole-v1").unwrapped
    assert not hasattr(ours, "action_masks")
    with pytest.raises(gym.error.ResetNeeded):
        ours.step(0)
    first, _ = ours.reset(seed=3)
    assert (ours.reset()[0] != first).all()
    assert (ours.reset(seed=3)[0] == first).all()
    theirs.state, over = first.astype(np.float64), False
    while not over:
        (obs, *rest), (wanted, *wanted_rest) = ours.step(1), theirs.step(1)
        np.testing.assert_allclose(obs, wanted, atol=1e-5)
        assert rest == wanted_rest
        over = rest[1]


@pytest.mark.parametrize(("gate", "push"), [(0, [0.0]), (4, [0.0]), (1.5, [0.0]), ([1], [0.0]), (1, 0.0)])
def test_an_action_outside_the_space_is_refused(turnstile, gate, push):
    turnstile.reset()
    with pytest.raises(UsageError, match="which is not in"):
        turnstile.step({"gate": gate, "push": push})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((Turnstile,), "takes an instance"),
        (("CartPole-v2",), "Did you mean CartPole-v1"),
        (("CartPole-v1", "human"), 'Use "rgb_array"'),
        ((Turnstile(), "rgb_array"), "no render method"),
        ((Turnstile(), None, {"far": 1}), "Did you mean fare"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(UsageError, match=words):
        to_gymnasium(*arguments)


def test_the_id_of_a_gymnasium_env_is_refused():
    with pytest.raises(UsageError, match="gives a Gymnasium env"):
        to_gymnasium("gymnasium.envs.classic_control:CartPoleEnv")
