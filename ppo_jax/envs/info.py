"""Says what an env has and what it can do, so that no other code needs to know what kind it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.spaces import BehaviorSpec


@dataclass(frozen=True)
class EnvInfo:
    """The facts about an opened env. The defaults are those of a plain host env with one agent.

    Attributes:
        label: Its name in messages.
        behaviors: Each one's spaces, and its agents in one env. In a game every agent counts as an env.
        max_episode_steps: Its time limit, if it has one that is known.
        declared_limit: A longer one than the usual cut, which only an attribute gives. It may never apply it.
        dt: The seconds of a step, if it says.
        time_scale: For a game that was given one, how many times faster than real time it runs.
        action_names, action_areas: Whatever the env has under those names, unchecked.
        metrics: How each metric is reduced over an episode, as far as that is known ahead.
        num_envs: The setting `env.num_envs`, if the env was made with it. None if the run may choose.
        agents_per_game: In a game, the most agents of one behavior that one copy was seen to have.

        traceable: It steps inside the compiled program, and all its metrics are known ahead.
        lockstep: It has a fixed number of agents, which all step together. A game's agents take turns.
        seeds_episodes: Each episode starts from a `reset` with its own `episode_seed`.
        seeds_overlap: Near seeds may share episodes, since it adds to a seed and does not hash it.
        ignores_batch_size: It plays the same episodes in a batch of any size.
        has_several_agents: An env's episode spans several agents' episodes.
        has_absent_agents: In lockstep, some agent may not decide at a step.
        has_teams: `AgentBuffers.team` says which side each agent is on.
        has_own_score: Its episodes are scored otherwise than they are learned from, as Atari's are.
        can_copy: `HostEnv.copy` works, so that evaluations have envs of their own.
        can_render: `HostEnv.render` gives pictures.
        shows_secrets: Those pictures, or the others' moves, show what a player may not know.

        defaults: Settings that suit it, for those that a config leaves out.
        critic_only: The keys of its observation that are meant for the critic.
        sensor_networks: By behavior, the `network.entities` and `network.goal` that its sensors ask for.
        metadata: What runs and models record of it beside its id, as strict JSON.
        normalizers: The wrappers in it that normalize by statistics which they go on updating.
        model_wrappers: Those that change observations or actions, innermost first.
        hiding_the_mask: The one that takes an action mask out of its observations, so that none is left.
        warnings: What the user should know before training in it.
        state_bytes, step_operations: The device memory of one env, and the traced operations in its step.
    """

    label: str
    behaviors: Mapping[str, Roster]
    max_episode_steps: int | None = None
    declared_limit: int | None = None
    dt: float | None = None
    time_scale: float | None = None
    action_names: object = None
    action_areas: object = None
    metrics: Reductions = field(default_factory=dict)
    num_envs: int | None = None
    agents_per_game: int | None = None

    traceable: bool = False
    lockstep: bool = True
    seeds_episodes: bool = False
    seeds_overlap: bool = True
    ignores_batch_size: bool = False
    has_several_agents: bool = False
    has_absent_agents: bool = False
    has_teams: bool = False
    has_own_score: bool = False
    can_copy: bool = False
    can_render: bool = False
    shows_secrets: bool = False

    defaults: Mapping[str, Any] = field(default_factory=dict)
    critic_only: tuple[str, ...] = ()
    sensor_networks: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    normalizers: Sequence[str] = ()
    model_wrappers: Sequence[str] = ()
    hiding_the_mask: str | None = None
    warnings: Sequence[str] = ()
    state_bytes: int = 0
    step_operations: int = 0

    @property
    def specs(self) -> dict[str, BehaviorSpec]:
        return {name: roster.spec for name, roster in self.behaviors.items()}

    @property
    def agents(self) -> dict[str, int]:
        """Each behavior's number of agents in one env."""
        return {name: roster.size for name, roster in self.behaviors.items()}

    def has_two_sides(self, behavior: str) -> bool:
        """Returns whether a behavior's agents can play each other, as two teams or as two halves.

        Only players who take turns may be uneven, since each of those plays for itself.
        """
        roster = self.behaviors[behavior]
        has_halves = roster.size > 1 if roster.takes_turns else roster.size % 2 == 0
        return self.has_teams and (has_halves or not self.lockstep)

    @property
    def traced_metrics(self) -> dict[str, Reductions]:
        """By behavior, the metrics that a traceable env's transitions hold."""
        return {
            name: {metric: self.metrics[metric] for metric in roster.metrics}
            for name, roster in self.behaviors.items()
        }
