"""Small envs with several agents or with params, whose every number is known."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import ppo_jax as pj


class Shifts(pj.MultiAgentEnv):
    """Four steps. Worker 0 leaves after two, and worker 1 joins after one and stays until the time limit.

    A worker sees which it is, and earns 1 a step. An absent one is given poison.
    """

    behaviors = {
        "worker": pj.Behavior(Box(0, 1, (1,)), Discrete(2), 2),
        "boss": pj.Behavior(Box(0, 1, (1,)), Box(-1, 1, (1,))),
    }
    max_episode_steps = 4

    def reset(self, key, params):
        return jnp.int32(0), self.report(jnp.int32(0))

    def step(self, key, t, action, params):
        return t + 1, self.report(t + 1)

    def report(self, t):
        active, acted = (jnp.array([now < 2, now >= 1]) for now in (t, t - 1))
        obs = jnp.where(active, jnp.arange(2.0), jnp.nan)[:, None]
        worker = pj.TimeStep(obs, jnp.where(acted, 1.0, 1e9), active=active, metrics={"pay": 5.0})
        return {"worker": worker, "boss": pj.TimeStep(jnp.zeros((1, 1)), 2.0)}


class Duel(pj.MultiAgentEnv):
    """For three steps each side picks a number, and the higher one scores. Who picks 0 leaves."""

    behaviors = {"duelist": pj.Behavior(Box(-1, 1, (2,)), Discrete(3), 2)}
    max_episode_steps = 3
    default_params = {"stake": 1.0}

    def reset(self, key, params):
        return (), {"duelist": pj.TimeStep(jax.random.uniform(key, (2, 2)))}

    def step(self, key, state, action, params):
        own = action["duelist"]
        reward = params["stake"] * jnp.sign(own - own[::-1])
        return (), {"duelist": pj.TimeStep(jax.random.uniform(key, (2, 2)), reward, own == 0)}


class Echo(pj.Env):
    """Shows its params, and earns `level` at each step."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Discrete(2)
    max_episode_steps = 20
    default_params = {"level": -1.0, "size": 0.0, "noise": 0.0, "count": 0}

    def reset(self, key, params):
        return (), pj.TimeStep(jnp.array([params[name] for name in self.default_params]))

    def step(self, key, state, action, params):
        return (), pj.TimeStep(self.reset(key, params)[1].obs, params["level"])


class HostEcho(gym.Env):
    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.options, self.t = options, 0
        return np.float32([options["size"]]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.options["size"]]), self.options["level"], False, self.t == 20, {}


def recaller(obs, action_mask=None):
    """Plays envs/recall.py, by noting the colour down."""
    recaller.colour = recaller.colour if obs["lamp"] == 4 else int(obs["lamp"])
    return recaller.colour if obs["at_doors"] else 0


class Sacrifice(pj.MultiAgentEnv):
    """At the first of three steps, one of two heroes may fall at a price. Only then is their group paid."""

    behaviors = {"hero": pj.Behavior(Box(0, 9, (2,)), Discrete(2), 2)}

    def reset(self, key, params):
        return (jnp.int32(0), jnp.bool(False)), {"hero": pj.TimeStep(self._obs(0), group=5)}

    def _obs(self, steps):
        return jnp.array([[1.0, steps], [0.0, steps]])

    def step(self, key, state, action, params):
        steps, has_fallen = state[0] + 1, state[1]
        falls = jnp.array([True, False]) & (steps == 1) & (action["hero"] == 1)
        outcome = {"terminated": falls | (steps == 3), "group_reward": has_fallen & (steps == 3)}
        return (steps, has_fallen | falls[0]), {
            "hero": pj.TimeStep(self._obs(steps), -0.2 * falls, **outcome)
        }
