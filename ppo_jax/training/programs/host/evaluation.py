"""Scores a policy during training in a copy of the env, so that training is left as it is."""

from collections.abc import Mapping

import numpy as np

from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.inference.actors import Actor, Players, RandomActor
from ppo_jax.inference.episodes import run_episodes
from ppo_jax.spaces import Arrays
from ppo_jax.training.programs.host.actor import Act, HostActor


def evaluate(
    env: HostEnv,
    settings: EvalConfig,
    actors: Mapping[str, HostActor],
    acts: Mapping[str, Act],
    two_sided: str | None,
) -> dict[str, EpisodeStats]:
    """Plays the evaluation's episodes with training's own compiled steps.

    Args:
        two_sided: A behavior that plays against a random opponent, and is scored on its own side.
    """
    assert settings.episodes
    random = np.random.default_rng(settings.seed)
    players = Players(
        {name: _CompiledActor(actor, acts[name], random) for name, actor in actors.items()},
        two_sided or next(iter(actors)),
        RandomActor(env.info.specs[two_sided], settings.seed) if two_sided else None,
    )
    played = run_episodes(env, players, settings.episodes, settings.seed, settings.sample)
    return {name: EpisodeStats.of(episodes, env.info.metrics) for name, episodes in played.items()}


class _CompiledActor(Actor):
    """A `HostActor` with its weights. With no noise, its draw is the most likely action."""

    def __init__(self, actor: HostActor, act: Act, random: np.random.Generator) -> None:
        self._actor, self._act, self._random = actor, act, random
        self._sizes = {name: actor.inputs.fields[name].shape[1] for name in ("memory", "gumbel", "normal")}
        self.memory_size = self._sizes["memory"]

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool) -> Arrays:
        inputs = obs | {"memory": memory} | ({} if mask is None else {"mask": mask})
        if sample:
            # For training's whole batch at least, so that the numbers do not depend on the copy's size.
            rows = max(len(memory), self._actor.layout.slots)
            inputs["gumbel"] = self._random.gumbel(size=(rows, self._sizes["gumbel"]))
            inputs["normal"] = self._random.standard_normal((rows, self._sizes["normal"]))
        outputs = self._actor.choose(self._act, inputs)
        return outputs | {"next_memory": outputs["memory"]}
