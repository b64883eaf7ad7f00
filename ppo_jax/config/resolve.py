"""Choosing the sizes that were left unset, and checking that all sizes fit together.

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

_ITERATIONS = 200  # at least, wherever the budget allows batches of _BATCH[0]
_BATCH = (256, 262_144)
_HOST_BATCH = (256, 4096)
_LOGGED_ROWS = 1000
_EVALUATIONS = 20
_SNAPSHOTS = 32


@dataclass(frozen=True)
class EnvShape:
    """What the sizes depend on.

    Attributes:
        sequence_lengths: By behavior, the steps that a gradient flows back through.
        on_host: The envs step in Python, so each one costs time.
        agents: In one env, by behavior; 1 if absent.
        shards: The devices that share the envs.
    """

    sequence_lengths: Mapping[str, int]
    max_episode_steps: int | None
    on_host: bool = False
    agents: Mapping[str, int] = field(default_factory=dict)
    collectives: int = 1


def resolve(config: Config, workload: EnvShape) -> Config:
    """The config with every setting in `AUTOMATIC` set."""
    _check_sections(config, workload)
    num_envs, steps = _batch_shape(config, workload)
    batch = num_envs * steps
    iterations = -(-config.total_steps // batch)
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
    episodes = config.eval.episodes or (10 if workload.on_host else 64)
    # Playing a step costs about a tenth of learning from it, except on the host, where the env is the cost.
    eval_cost = episodes * (workload.max_episode_steps or 1000) * (10 if workload.on_host else 2)
    settings = merged(
        config.model_dump(),
        {
            "env": {"num_envs": num_envs},
            "ppo": {"rollout_steps": steps},
            "eval": {
                "episodes": episodes,
                "every_steps": config.eval.every_steps
                or max(-(-iterations // _EVALUATIONS), -(-eval_cost // batch)) * batch,
            },
            "logging": {
                "every_iterations": config.logging.every_iterations or -(-iterations // _LOGGED_ROWS)
            },
        },
    )
    if config.self_play and not config.self_play.snapshot_every_steps:
        settings["self_play"]["snapshot_every_steps"] = -(-iterations // _SNAPSHOTS) * batch
    for name, length in workload.sequence_lengths.items():
        batch_of = BatchShape(num_envs, workload.agents.get(name, 1), steps, length, workload.collectives)
        split = batch_of.split(config.for_behavior(name)[1])
        for key, value in split.items():
            if settings["ppo"][key] is None:
                settings["ppo"][key] = value
            if settings["ppo"][key] != value or key in settings["behaviors"].get(name, {}).get("ppo", {}):
                settings = merged(settings, {"behaviors": {name: {"ppo": {key: value}}}})
    return Config(**settings)


def _check_sections(config: Config, workload: EnvShape) -> None:
    for name, own in config.behaviors.items():
        if name not in workload.sequence_lengths:
            raise UsageError(
                f"behaviors.{name} is not a behavior of this env. {suggest(name, workload.sequence_lengths)}"
            )
        if "rollout_steps" in own.ppo:
            raise UsageError(f"behaviors.{name} cannot have its own rollout_steps. Set ppo.rollout_steps.")
    if (scored := config.eval.behavior) and scored not in workload.sequence_lengths:
        advice = suggest(scored, workload.sequence_lengths)
        raise UsageError(f"eval.behavior={scored} is not a behavior of this env. {advice}")
    if all(config.behavior(name).frozen for name in workload.sequence_lengths):
        raise UsageError("Every behavior is frozen, so there is nothing to train. Set one's frozen to false.")
    for name in ("stop_at_return", "patience"):
        if not config.eval.enabled and getattr(config.eval, name) is not None:
            raise UsageError(f"eval.{name} needs evaluations. Set eval.enabled=true, or eval.{name}=null.")
    if (config.eval.episodes or 0) > MAX_EVAL_EPISODES:
        raise UsageError(
            f"eval.episodes={config.eval.episodes:,} is past the limit of {MAX_EVAL_EPISODES:,}."
        )


def _batch_shape(config: Config, workload: EnvShape) -> tuple[int, int]:
    """`env.num_envs` and `ppo.rollout_steps`."""
    low, high = _HOST_BATCH if workload.on_host else _BATCH
    batch = min(max(_power_of_two_below(config.total_steps / _ITERATIONS), low), high)
    num_envs, steps = config.env.num_envs, config.ppo.rollout_steps
    if num_envs is None:
        num_envs = _power_of_two_below(batch / (steps or 64))
        num_envs = min(max(num_envs, 1 if steps else 8), 16) if workload.on_host else num_envs
        num_envs = -(-num_envs // workload.collectives) * workload.collectives
    if steps is None:
        length = math.lcm(*workload.sequence_lengths.values())
        longest = 2048 if workload.on_host else 256
        steps = min(max(_power_of_two_below(batch / num_envs), 32), longest)
        steps = -(-steps // length) * length
    return num_envs, steps


def _power_of_two_below(x: float) -> int:
    return 1 << max(int(x).bit_length() - 1, 0)
