"""This module chooses the sizes that were left unset, and checks that all sizes fit together.

The choice follows the env and the step budget, so that a config means the same run everywhere. The number of
devices changes it only where it would otherwise not divide among them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ppo_jax.config.batch_shape import BatchShape
from ppo_jax.config.schema import Config
from ppo_jax.config.values import merged
from ppo_jax.errors import UsageError, suggest

# These are the settings that `resolve` chooses when they are None.
AUTOMATIC = (
    "env.num_envs",
    "ppo.rollout_steps",
    "ppo.minibatches",
    "ppo.shuffle_block",
    "eval.every_steps",
    "eval.episodes",
    "logging.every_iterations",
    "self_play.snapshot_every_steps",
)
MAX_ITERATIONS = 2**31 - 1
MAX_BATCH = 2**31 - 1
MAX_EVAL_EPISODES = 100_000
MAX_RUNS = 1024  # in a sweep

# The automatic sizes aim for these numbers in a run.
_MIN_ITERATIONS = 200  # wherever the budget allows as many of the smallest batch
_BATCH_RANGE = (256, 262_144)
_HOST_BATCH_RANGE = (256, 4096)
_LOGGED_ROWS = 1000
_EVALUATIONS = 20
_SNAPSHOTS = 32


@dataclass(frozen=True)
class EnvShape:
    """An EnvShape holds the facts about the env and the machine that the sizes depend on.

    Attributes:
        sequence_lengths: By behavior, the steps that a gradient flows back through.
        max_episode_steps: The env's time limit, if it has one.
        on_host: Whether the envs step in Python, so that each one costs time.
        agents: By behavior, the number of agents in one env; 1 if absent.
        num_devices: The number of devices that share the envs.
        num_envs, agents_per_game: As in `defaults.EnvTraits`.
    """

    sequence_lengths: Mapping[str, int]
    max_episode_steps: int | None
    on_host: bool = False
    agents: Mapping[str, int] = field(default_factory=dict)
    num_devices: int = 1
    num_envs: int | None = None
    agents_per_game: int | None = None


def resolve(config: Config, env: EnvShape) -> Config:
    """Returns the config with a value for every setting in `AUTOMATIC`."""
    _check_sections(config, env)
    num_envs, steps = _choose_rollout_size(config, env)
    batch = num_envs * steps
    iterations = _ceil_div(config.total_steps, batch)
    if batch > MAX_BATCH:
        raise UsageError(
            f"A rollout of {batch:,} steps ({num_envs:,} envs x {steps:,}) cannot fit in memory, and is past "
            f"the limit of {MAX_BATCH:,}. Lower env.num_envs or ppo.rollout_steps."
        )
    if iterations > MAX_ITERATIONS:
        raise UsageError(
            f"total_steps={config.total_steps:,} takes {iterations:,} iterations of {batch:,} steps, and the "
            f"limit is {MAX_ITERATIONS:,}. Lower it, or raise env.num_envs."
        )
    episodes = config.eval.episodes or (10 if env.on_host else 64)
    # Playing a step costs about a tenth of learning from it, except on the host, where the env is the cost.
    eval_cost = episodes * (env.max_episode_steps or 1000) * (10 if env.on_host else 2)
    eval_cost = 0 if env.num_envs else eval_cost  # a batched env is scored by its training episodes
    iterations_per_eval = max(_ceil_div(iterations, _EVALUATIONS), _ceil_div(eval_cost, batch))
    settings = merged(
        config.model_dump(),
        {
            "env": {"num_envs": num_envs},
            "ppo": {"rollout_steps": steps},
            "eval": {
                "episodes": episodes,
                "every_steps": config.eval.every_steps or iterations_per_eval * batch,
            },
            "logging": {
                "every_iterations": config.logging.every_iterations or _ceil_div(iterations, _LOGGED_ROWS)
            },
        },
    )
    if config.self_play and not config.self_play.snapshot_every_steps:
        settings["self_play"]["snapshot_every_steps"] = _ceil_div(iterations, _SNAPSHOTS) * batch
    for name, length in env.sequence_lengths.items():
        shape = BatchShape(num_envs, env.agents.get(name, 1), steps, length, env.num_devices)
        split = shape.split(config.for_behavior(name)[1])
        # The first behavior's sizes go in `ppo`, and a behavior that needs others gets an override.
        for key, value in split.items():
            if settings["ppo"][key] is None:
                settings["ppo"][key] = value
            if settings["ppo"][key] != value or key in settings["behaviors"].get(name, {}).get("ppo", {}):
                settings = merged(settings, {"behaviors": {name: {"ppo": {key: value}}}})
    return Config(**settings)


def _check_sections(config: Config, env: EnvShape) -> None:
    for name, overrides in config.behaviors.items():
        if name not in env.sequence_lengths and not env.agents_per_game:  # a game's may appear later
            raise UsageError(
                f"behaviors.{name} is not a behavior of this env. {suggest(name, env.sequence_lengths)}"
            )
        if "rollout_steps" in overrides.ppo:
            raise UsageError(f"behaviors.{name} cannot have its own rollout_steps. Set ppo.rollout_steps.")
    if (eval_behavior := config.eval.behavior) and eval_behavior not in env.sequence_lengths:
        hint = suggest(eval_behavior, env.sequence_lengths)
        raise UsageError(f"eval.behavior={eval_behavior} is not a behavior of this env. {hint}")
    if all(config.behavior(name).frozen for name in env.sequence_lengths):
        raise UsageError("Every behavior is frozen, so there is nothing to train. Set one's frozen to false.")
    for name in ("stop_at_return", "patience"):
        if not config.eval.enabled and getattr(config.eval, name) is not None:
            raise UsageError(f"eval.{name} needs evaluations. Set eval.enabled=true, or eval.{name}=null.")
    if (config.eval.episodes or 0) > MAX_EVAL_EPISODES:
        raise UsageError(
            f"eval.episodes={config.eval.episodes:,} is past the limit of {MAX_EVAL_EPISODES:,}."
        )


def _choose_rollout_size(config: Config, env: EnvShape) -> tuple[int, int]:
    """Returns `env.num_envs` and `ppo.rollout_steps`, choosing those that are unset."""
    low, high = _HOST_BATCH_RANGE if env.on_host else _BATCH_RANGE
    batch = min(max(_power_of_two_below(config.total_steps / _MIN_ITERATIONS), low), high)
    num_envs, steps = env.num_envs or config.env.num_envs, config.ppo.rollout_steps
    if num_envs is None:
        num_envs = _power_of_two_below(batch / (steps or 64))
        num_envs = min(max(num_envs, 1 if steps else 8), 16) if env.on_host else num_envs
        num_envs = _ceil_div(num_envs, env.num_devices) * env.num_devices
    if steps is None:
        length = math.lcm(*env.sequence_lengths.values())
        longest = 2048 if env.on_host else 256
        steps = min(max(_power_of_two_below(batch / num_envs), 32), longest)
        if env.agents_per_game:  # a game's step is one agent's decision, and each agent needs a run of them
            steps = max(steps, _power_of_two_below(max(32, length) * 2 * env.agents_per_game - 1))
        steps = _ceil_div(steps, length) * length
    return num_envs, steps


def _power_of_two_below(x: float) -> int:
    """Returns the largest power of two that is at most `x`, and at least 1."""
    return 1 << max(int(x).bit_length() - 1, 0)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
