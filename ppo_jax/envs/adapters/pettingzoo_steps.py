"""Steps a PettingZoo env through either of its interfaces, and reports each step in one form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ppo_jax.envs.host.checks import EnvApiError

Agent = Any  # its name, which is usually text


class Step(NamedTuple):
    """What a reset or a step gave. Each mapping is by agent.

    Attributes:
        obs: At least of the agents that decide.
        in_play, deciding: The agents that go on, and those of them whose action the next step needs.
        truncated: Of the agents that have just left, those whose episode was only cut short.
    """

    obs: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    in_play: set[Agent]
    deciding: set[Agent]
    truncated: set[Agent]


class ParallelSteps:
    """A parallel env, in which every agent decides at every step."""

    takes_turns = False

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Any) -> Step:
        obs, infos = self.env.reset(seed=seed, options=options)
        return Step(obs, {}, infos, set(self.env.agents), set(self.env.agents), set())

    def step(self, actions: Mapping[Agent, Any]) -> Step:
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        in_play = {x for x in self.env.agents if not (terminations.get(x) or truncations.get(x))}
        # Without a last observation there is no value to bootstrap from, so that counts as terminated.
        truncated = {x for x in obs if truncations.get(x) and not terminations.get(x)}
        return Step(obs, rewards, infos, in_play, in_play, truncated)


class TurnSteps:
    """A turn-based (AEC) env. A step is one move, and then the leaving of the agents that it has ended."""

    takes_turns = True

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Any) -> Step:
        self.env.reset(seed=seed, options=options)
        return self._until_next_move({})

    def step(self, actions: Mapping[Agent, Any]) -> Step:
        self.env.step(actions[self.env.agent_selection])
        return self._until_next_move(dict(self.env.rewards))

    def _until_next_move(self, rewards: Mapping[Agent, Any]) -> Step:
        env, infos = self.env, dict(self.env.infos)
        ended = {x for x in env.agents if env.terminations[x] or env.truncations[x]}
        truncated = {x for x in ended if not env.terminations[x]}
        if len(ended) == len(env.agents):
            return Step({}, rewards, infos, set(), set(), truncated)
        while (agent := env.agent_selection) in ended:
            env.step(None)
            if agent in env.agents:
                raise EnvApiError(
                    f"kept {agent} among its agents after it had ended. Have `step` call "
                    "self._was_dead_step(action) for such an agent"
                )
        return Step(
            {agent: env.observe(agent)}, rewards, infos | dict(env.infos), set(env.agents), {agent}, truncated
        )
