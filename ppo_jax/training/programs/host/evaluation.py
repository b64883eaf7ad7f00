"""Scores a policy during training in a copy of the env, so that training is left as it is."""

from collections.abc import Collection, Mapping

import numpy as np

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.inference.actors import Actor, Players, RandomActor
from ppo_jax.inference.episodes import run_episodes
from ppo_jax.spaces import Arrays
from ppo_jax.training.programs.host.actor import Act, HostActor


def evaluate(
    env: HostEnv,
    seed: int,
    count: int,
    sampled: Collection[str],
    actors: Mapping[str, HostActor],
    acts: Mapping[str, Act],
    two_sided: str | None,
    opponent: Act | None = None,
) -> dict[str, EpisodeStats]:
    """Plays the first `count` episodes of `seed` with training's own compiled steps.

    Args:
        sampled: The behaviors that sample their actions.
        acts: A behavior that has none acts at random.
        two_sided: A behavior that plays against an opponent, and is scored on its own side.
        opponent: Its step, which samples. By default it plays at random.
    """
    random = np.random.default_rng(seed)
    other_side: Actor | None = None
    if two_sided:
        spec = env.info.specs[two_sided]
        other_side = (
            _CompiledActor(actors[two_sided], opponent, random) if opponent else RandomActor(spec, seed)
        )
    players = Players(
        {
            name: _CompiledActor(actor, acts[name], random if name in sampled else None)
            for name, actor in actors.items()
            if name in acts
        },
        two_sided or next(iter(actors)),
        other_side,
    )
    played = run_episodes(env, players, count, seed)
    return {name: EpisodeStats.of(episodes, env.info.metrics) for name, episodes in played.items()}


class _CompiledActor(Actor):
    """A `HostActor` with its weights. Without `random` it takes the most likely action."""

    def __init__(self, actor: HostActor, act: Act, random: np.random.Generator | None) -> None:
        self._actor, self._act, self._random = actor, act, random
        self._sizes = {name: actor.inputs.fields[name].shape[1] for name in ("memory", "gumbel", "normal")}
        self.memory_size = self._sizes["memory"]

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool | None) -> Arrays:
        inputs = obs | {"memory": memory} | ({} if mask is None else {"mask": mask})
        if not self._random:  # `choose` keeps what it was last given
            inputs |= {name: np.zeros((len(memory), self._sizes[name])) for name in ("gumbel", "normal")}
        else:
            # For training's whole batch at least, so that the numbers do not depend on the copy's size.
            rows = max(len(memory), self._actor.layout.slots)
            inputs["gumbel"] = self._random.gumbel(size=(rows, self._sizes["gumbel"]))
            inputs["normal"] = self._random.standard_normal((rows, self._sizes["normal"]))
        outputs = self._actor.choose(self._act, inputs)
        return outputs | {"next_memory": outputs["memory"]}
