"""Playing whole episodes on fixed seeds, to score a policy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.envs.vector import EnvParams, EnvState, Observation, VectorEnv
from ppo_jax.policy.policy import Policy, Weights

MAX_EPISODE_STEPS = 10_000  # where an env has no time limit of its own


class Episodes(NamedTuple):
    """One behavior's, `[episodes]`."""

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


class Game(NamedTuple):
    """Episodes under way, side by side."""

    env: EnvState
    seen: dict[str, Observation]
    playing: dict[str, jax.Array]
    episodes: dict[str, Episodes]
    step: jax.Array


class Referee:
    """Runs one episode in each env. Episode i of a seed is the same whoever plays it, and however many."""

    def __init__(self, env: VectorEnv, episodes: int, seed: int) -> None:
        self.env, self.count, self._seed = env, episodes, seed

    def _keys(self, step: jax.Array | int) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(np.uint32(self._seed)), step)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(self.count))

    def start(self, params: EnvParams) -> Game:
        state, seen = self.env.reset(self._keys(0), params)
        playing = {name: jnp.ones(self.count, bool) for name in seen}
        zeros = jnp.zeros(self.count)
        none = {
            name: Episodes(zeros, zeros, dict.fromkeys(metrics, zeros))
            for name, metrics in self.env.metric_names.items()
        }
        return Game(state, seen, playing, none, jnp.zeros((), jnp.int32))

    def goes_on(self, game: Game) -> jax.Array:
        anyone = jnp.stack([playing.any() for playing in game.playing.values()]).any()
        return anyone & (game.step < min(self.env.max_episode_steps or MAX_EPISODE_STEPS, 2**31 - 1))

    def step(self, game: Game, actions: Mapping[str, dict[str, jax.Array]], params: EnvParams) -> Game:
        state, transitions = self.env.advance(self._keys(game.step + 1), game.env, actions, params)
        seen, playing, episodes = {}, {}, {}
        for name, transition in transitions.items():
            was, added = game.playing[name], Episodes(transition.reward, 1.0, transition.metrics)
            episodes[name] = jax.tree.map(
                lambda sums, x, was=was: sums + jnp.where(was, x, 0.0), game.episodes[name], added
            )
            playing[name] = was & ~(transition.terminated | transition.truncated)
            seen[name] = transition.next
        return Game(state, seen, playing, episodes, game.step + 1)

    def play(
        self, policies: Mapping[str, Policy], sample: bool, weights: Mapping[str, Weights], params: EnvParams
    ) -> dict[str, Episodes]:
        """As one pure function. It has keys of its own, so it leaves training as it is."""
        noise_key = jax.random.split(jax.random.key(np.uint32(self._seed)))[1]

        def turn(carry: tuple[Game, dict[str, jax.Array]]) -> tuple[Game, dict[str, jax.Array]]:
            game, memories, actions = carry[0], dict(carry[1]), {}
            for i, (name, policy) in enumerate(policies.items()):
                distribution, _, memories[name] = policy.infer(
                    weights[name], *game.seen[name], memories[name]
                )
                action = distribution.mode()
                if sample:
                    key = jax.random.fold_in(noise_key, game.step * len(policies) + i)
                    action = distribution.sample(policy.draw_noise(key, (self.count,)))
                actions[name] = policy.actions.to_env(action)
            return self.step(game, actions, params), memories

        start = self.start(params), {name: policy.no_memory(self.count) for name, policy in policies.items()}
        return jax.lax.while_loop(lambda carry: self.goes_on(carry[0]), turn, start)[0].episodes

    def play_on_host(
        self, act: Callable[[str, Observation], dict[str, np.ndarray]], params: EnvParams
    ) -> dict[str, Episodes]:
        """With actions from outside jax. `act` gets a behavior's name and what its agents see."""
        step, goes_on, game = jax.jit(self.step), jax.jit(self.goes_on), jax.jit(self.start)(params)
        while goes_on(game):
            game = step(
                game, {name: act(name, seen) for name, seen in jax.device_get(game.seen).items()}, params
            )
        return jax.device_get(game.episodes)
