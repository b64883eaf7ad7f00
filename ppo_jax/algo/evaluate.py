"""Playing whole episodes on fixed seeds, to score a policy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.self_play import other_side
from ppo_jax.algo.trajectory import where_rows
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.vector import EnvParams, EnvState, VectorEnv
from ppo_jax.policy.distributions import Distribution
from ppo_jax.policy.policy import Policy, Weights

MAX_EPISODE_STEPS = 10_000  # where an env has no time limit of its own


class EpisodeStats(NamedTuple):
    """One behavior's, `[episodes]`. With several agents in an env, each figure is the mean over them."""

    returns: Any
    lengths: Any
    metrics: Mapping[str, Any]  # sums of what the env reports

    def summary(self) -> dict[str, float]:
        returns = np.asarray(self.returns, np.float64)
        return {
            "episode_return": float(returns.mean()),
            "episode_return_std": float(returns.std()),
            "episode_length": float(np.asarray(self.lengths).mean()),
            "episodes": len(returns),
            **{f"env/{name}": float(np.asarray(sums).mean()) for name, sums in self.metrics.items()},
        }


def step_stats(transition: Transition, envs: int, share: Any = 1.0) -> EpisodeStats:
    """What a step adds to each env's episode. `share` weights the agents, and is 1 on average."""
    acted = np.ones(envs, np.float32) if transition.acted is None else transition.acted
    gains = EpisodeStats(transition.reward, acted, transition.metrics)
    return jax.tree.map(lambda x: (x * share).reshape(envs, -1).mean(1), gains)


class EvalState(NamedTuple):
    """Episodes under way, side by side."""

    env: EnvState
    observation: dict[str, Observation]
    playing: jax.Array
    episodes: dict[str, EpisodeStats]
    step: jax.Array


class Evaluator:
    """Runs one episode in each env. Episode i of a seed is the same whoever plays it, and however many.

    Args:
        two_sided: A behavior that plays each side in turn against a random player, and is scored there.
    """

    def __init__(self, env: VectorEnv, episodes: int, seed: int, two_sided: str | None = None) -> None:
        self.env, self.count, self._seed, self._two_sided = env, episodes, seed, two_sided

    def _random_agents(self, name: str) -> jax.Array:
        return other_side(jnp.arange(self.count) % 2 > 0, self.env.splitter.agents[name])

    def _keys(self, step: jax.Array | int) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(np.uint32(self._seed)), step)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self.count))

    def start(self, params: EnvParams) -> EvalState:
        state, observation = self.env.reset(self._keys(0), params)
        playing = jnp.ones(self.count, bool)
        zeros = jnp.zeros(self.count)
        none = {
            name: EpisodeStats(zeros, zeros, dict.fromkeys(metrics, zeros))
            for name, metrics in self.env.splitter.metric_names.items()
        }
        return EvalState(state, observation, playing, none, jnp.zeros((), jnp.int32))

    def goes_on(self, game: EvalState) -> jax.Array:
        return game.playing.any() & (
            game.step < min(self.env.max_episode_steps or MAX_EPISODE_STEPS, 2**31 - 1)
        )

    def step(
        self, game: EvalState, actions: Mapping[str, dict[str, jax.Array]], params: EnvParams
    ) -> EvalState:
        state, transitions = self.env.advance(self._keys(game.step + 1), game.env, actions, params)
        observation, episodes = {}, {}
        for name, transition in transitions.items():
            share = 2.0 * ~self._random_agents(name) if name == self._two_sided else 1.0
            added = jax.tree.map(
                lambda x: jnp.where(game.playing, x, 0.0), step_stats(transition, self.count, share)
            )
            observation[name], episodes[name] = (
                transition.next,
                jax.tree.map(jnp.add, game.episodes[name], added),
            )
        ended = (
            transition.terminated | transition.truncated
            if transition.restarted is None
            else transition.restarted
        )
        return EvalState(
            state, observation, game.playing & ~ended.reshape(self.count, -1)[:, 0], episodes, game.step + 1
        )

    def play(
        self, policies: Mapping[str, Policy], sample: bool, weights: Mapping[str, Weights], params: EnvParams
    ) -> dict[str, EpisodeStats]:
        """As one pure function. It has keys of its own, so it leaves training as it is."""
        noise_key = jax.random.split(jax.random.key(np.uint32(self._seed)))[1]

        def turn(carry: tuple[EvalState, dict[str, jax.Array]]) -> tuple[EvalState, dict[str, jax.Array]]:
            game, memories, actions = carry[0], dict(carry[1]), {}
            for i, (name, policy) in enumerate(policies.items()):
                obs, mask, active = game.observation[name]
                distribution, _, memory = policy.infer(weights[name], obs, mask, memories[name])
                memories[name] = memory if active is None else jnp.where(active[:, None], memory, 0.0)
                key = jax.random.fold_in(noise_key, game.step * len(policies) + i)
                noise = policy.draw_noise(key, (len(memory),))
                action = distribution.sample(noise) if sample else distribution.mode()
                if name == self._two_sided:
                    head, log_std = (
                        jnp.zeros((len(memory), policy.actions.head_size)),
                        jnp.zeros(policy.actions.size),
                    )
                    random = Distribution(policy.actions.branches, head, log_std, mask).sample(noise)
                    action = where_rows(self._random_agents(name), random, action)
                actions[name] = policy.actions.to_env(action)
            return self.step(game, actions, params), memories

        agents = self.env.splitter.agents
        start = (
            self.start(params),
            {name: p.no_memory(self.count * agents[name]) for name, p in policies.items()},
        )
        return jax.lax.while_loop(lambda carry: self.goes_on(carry[0]), turn, start)[0].episodes

    def play_on_host(
        self, act: Callable[[str, Observation], dict[str, np.ndarray]], params: EnvParams
    ) -> dict[str, EpisodeStats]:
        """With actions from outside jax. `act` gets a behavior's name and what its agents see."""
        step, goes_on, game = jax.jit(self.step), jax.jit(self.goes_on), jax.jit(self.start)(params)
        while goes_on(game):
            game = step(
                game,
                {
                    name: act(name, observation)
                    for name, observation in jax.device_get(game.observation).items()
                },
                params,
            )
        return jax.device_get(game.episodes)
