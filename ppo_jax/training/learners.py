"""Fits each behavior's learner to how its agents play: in groups, in turns, or against snapshots."""

from typing import Any

from ppo_jax.algo.groups.critic import GroupCritic
from ppo_jax.algo.self_play.sides import Sides
from ppo_jax.config.batch_shape import counted_ppo
from ppo_jax.config.schema import Config
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy
from ppo_jax.utils.collectives import Collectives


def columns_per_env(env: EnvInfo, config: Config) -> dict[str, int]:
    """Returns how many columns of each behavior's batch one env fills.

    Players who take turns share one, unless memory needs each one's steps in sequence.
    """
    return {
        name: 1 if roster.takes_turns and not config.for_behavior(name)[0].memory else roster.size
        for name, roster in env.behaviors.items()
    }


def has_group_critic(env: EnvInfo, config: Config, behavior: str) -> bool:
    """Reads `ppo.critic`. Raises UsageError for a group critic that could see no more than the agent does."""
    setting, roster = config.for_behavior(behavior)[1].critic, env.behaviors[behavior]
    if setting == "own" or config.behavior(behavior).frozen:
        return False
    if roster.state_size:
        return True
    if setting == "auto":
        return roster.has_groups and not roster.takes_turns
    if roster.takes_turns or (env.lockstep and roster.size == 1 and not roster.has_groups):
        why = "takes turns, so its other agents show nothing" if roster.takes_turns else "has a single agent"
        raise UsageError(
            f"ppo.critic=group does not fit {behavior}, which {why}, in an env with no state() to read. "
            f"Leave it out, or set behaviors.{behavior}.ppo.critic=own."
        )
    return roster.has_groups or env.lockstep  # a game may show its first group later


def learner_arguments(
    env: EnvInfo, config: Config, behavior: str, policy: Policy, collectives: Collectives
) -> dict[str, Any]:
    """Returns those of `Learner` that follow from the env. `config` is resolved."""
    roster, columns = env.behaviors[behavior], columns_per_env(env, config)[behavior]
    ppo, sides = counted_ppo(config, behavior, columns), Sides.of(config, env.behaviors)
    critic = None
    if has_group_critic(env, config, behavior):
        size = 1 if roster.takes_turns else roster.size
        is_two_sided = sides and sides.two_sided == behavior
        groups = tuple(2 if is_two_sided and place >= size // 2 else 1 for place in range(size))
        critic = GroupCritic(policy, ppo, groups, roster.state_size, collectives)
    return {
        "config": ppo,
        "group_critic": critic,
        "may_sit_out": bool(sides and not sides.two_sided and behavior in sides.behaviors),
        "packed_players": roster.size // columns,
        "has_growth": config.grow is not None,
    }
