"""Playing a model: many episodes for a score, or one step by step."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.evaluate import MAX_EPISODE_STEPS, EpisodeStats, Evaluator
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.host.masks import action_mask
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.to_gymnasium import make_gymnasium
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import MultiAgentActor, multi_agent_actor
from ppo_jax.run.directory import PathLike
from ppo_jax.utils import imports


class Actor(Protocol):
    """What `OnnxPolicy` offers for one observation."""

    def outputs(self, obs: Any, action_mask: Any = None) -> dict[str, np.ndarray]: ...
    def reset(self) -> None: ...


class Step(NamedTuple):
    obs: Any
    mask: np.ndarray | None
    outputs: dict[str, np.ndarray]
    reward: float  # with several agents, the mean over the cast's own
    after: Any  # the next observation


def open_env(policy: OnnxPolicy | None, settings: EnvConfig, pictures: bool = False) -> gymnasium.Env:
    """With `pictures`, its `render_mode` is set if it has a renderer."""
    env = make_gymnasium(settings)
    if policy and not multi_agent_spec(env):
        policy.check_fit(env)
    if pictures and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        return make_gymnasium(settings, "rgb_array")
    return env


def actor_for(
    env: gymnasium.Env, source: PathLike, policy: OnnxPolicy, against: str | None, seed: int
) -> Any:
    """The policy itself, or a `MultiAgentActor` around it."""
    if agent_spec := multi_agent_spec(env):
        return multi_agent_actor(agent_spec, source, policy, against, seed)
    if against:
        raise UsageError("--against is for an env with several agents, and this one has one. Leave it out.")
    return policy


def seconds_per_step(policy: OnnxPolicy | None, env: gymnasium.Env) -> float:
    with contextlib.suppress(KeyError, ValueError):
        if policy and 0 < (dt := float(policy.metadata["dt"])) < np.inf:
            return dt
    return 1 / (env.metadata.get("render_fps") or 30)


class Episode:
    """One under way, in an env with Gymnasium's interface."""

    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        self.env, self.length, self.total, self.ended = env, 0, 0.0, False
        self.obs, info = _guarded(lambda: env.reset(seed=seed))
        self.mask = action_mask(env, info)
        self._limit = np.inf if env.spec and env.spec.max_episode_steps else MAX_EPISODE_STEPS

    def step(self, actor: Actor, sample: bool) -> Step:
        env, obs, mask = self.env, self.obs, self.mask
        outputs, name = actor.outputs(obs, mask), "sampled_action" if sample else "action"
        leaves = spaces.leaves(env.action_space, name)
        flat = {path: np.asarray(outputs[path], leaf.dtype)[()] for path, leaf in leaves.items()}
        action = spaces.unflatten(env.action_space, flat, name)
        self.obs, reward, terminated, truncated, info = _guarded(lambda: env.step(action))
        if isinstance(actor, MultiAgentActor):
            reward = actor.gains(self.obs)[actor.focus]["episode_return"]
        self.length, self.total = self.length + 1, self.total + np.asarray(reward, float).item()
        self.ended = bool(terminated or truncated) or self.length >= self._limit
        self.mask = None if mask is None or self.ended else action_mask(env, info)
        return Step(obs, mask, outputs, np.asarray(reward, float).item(), self.obs)


def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except UsageError:
        raise
    except Exception as error:
        raise TrainingError(imports.explain("Playing the env", error)) from error


def iter_steps(env: gymnasium.Env, actor: Actor, seed: int, sample: bool) -> Iterator[Step]:
    """Of one episode."""
    episode = Episode(env, seed)
    actor.reset()
    while not episode.ended:
        yield episode.step(actor, sample)


def one_by_one(env: gymnasium.Env, actor: Actor, episodes: int, seed: int, sample: bool) -> EpisodeStats:
    """Episode i starts from `reset(seed=seed + i)`."""
    seeds = itertools.islice(itertools.count(seed), episodes)
    rewards = [[turn.reward for turn in iter_steps(env, actor, own, sample)] for own in seeds]
    return EpisodeStats(np.array([sum(r) for r in rewards]), np.array([len(r) for r in rewards]), {})


def play_cast(
    env: gymnasium.Env, cast: MultiAgentActor, episodes: int, seed: int, sample: bool
) -> tuple[dict[str, EpisodeStats], np.ndarray]:
    """Also returns by how much the cast's own side led each episode."""
    leads = np.zeros(episodes)
    sums: dict[str, dict[str, np.ndarray]] = {name: {} for name in cast.agent_spec}
    for episode in range(episodes):
        for turn in iter_steps(env, cast, seed + episode, sample):
            leads[episode] += np.where(cast.ours, 1, -1) @ turn.after[cast.focus]["reward"]
            for name, gains in cast.gains(turn.after).items():
                for key, gain in gains.items():
                    sums[name].setdefault(key, np.zeros(episodes))[episode] += gain
    return {
        name: EpisodeStats(
            own.pop("episode_return"), own.pop("episode_length"), {k[4:]: x for k, x in own.items()}
        )
        for name, own in sums.items()
    }, leads


def play(policy: OnnxPolicy, settings: EnvConfig, episodes: int, seed: int, sample: bool) -> EpisodeStats:
    """A JAX env plays all its episodes side by side."""
    env = registry.make_env(settings)
    if isinstance(env, gymnasium.Env):
        with env:
            policy.check_fit(env)
            return one_by_one(env, policy, episodes, seed, sample)
    params = resolve_params(env, settings.params)
    quick_check(env, params)
    policy.check_fit(env)

    def act(behavior: str, seen: Observation) -> dict[str, Any]:
        action = policy(spaces.unflatten(env.observation_space, seen.obs, "obs"), seen.mask, sample)
        return spaces.flatten(env.action_space, action, "action")

    policy.reset()
    referee = Evaluator(VectorEnv(env, params, settings.max_episode_steps), episodes, seed)
    return referee.play_on_host(act, params)[spaces.AGENT]


def margin(returns: np.ndarray) -> float | None:
    """Half the width of the mean's 95% confidence interval, by Student's t."""
    from scipy.special import stdtrit

    if (count := len(returns)) < 2:
        return None
    return float(stdtrit(count - 1, 0.975) * np.std(returns, ddof=1, dtype=np.float64) / count**0.5)


def described(played: EpisodeStats) -> dict[str, Any]:
    summary, half = played.summary(), margin(played.returns)
    mean = summary["episode_return"]
    return summary | {
        "confidence_interval": [mean - half, mean + half] if half is not None and half < np.inf else None
    }
