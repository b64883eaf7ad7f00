"""Chooses the sizes that were left unset, and checks that all sizes fit together.

The choice follows the env and the step budget, so that a config means the same run everywhere. The number of
devices changes it only where it would otherwise not divide among them.
"""

import math
from collections.abc import Collection, Mapping

from ppo_jax.config.batch_shape import BatchShape
from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.schema import Config
from ppo_jax.config.values import merged
from ppo_jax.errors import UsageError, suggest

# These are the settings that `resolve` chooses when they are None. Of the minibatches it chooses the number.
AUTOMATIC = (
    "env.num_envs",
    "ppo.rollout_steps",
    "ppo.minibatches",
    "ppo.minibatch_size",
    "ppo.shuffle_block",
    "ppo.warmup_iterations",
    "eval.every_steps",
    "eval.episodes",
    "eval.confirm_episodes",
    "logging.every_iterations",
    "self_play.snapshot_every_steps",
    "self_play.best_by_pool",
)
MAX_ITERATIONS = 2**31 - 1
MAX_BATCH = 2**31 - 1
MAX_EVAL_EPISODES = 100_000
MAX_RUNS = 1024  # in a sweep

# The automatic sizes aim for these numbers in a run.
_MIN_ITERATIONS = 200  # wherever the budget allows as many of the smallest batch
_BATCH_RANGE = (256, 262_144)
_HOST_BATCH_RANGE = (256, 4096)
_MIN_MINIBATCHES = 4000  # in one pass over all its steps, as far as each has `SMALLEST_MINIBATCH` of them
SMALLEST_MINIBATCH = 512
_LOGGED_ROWS = 1000
_EVALUATIONS = 20
_SNAPSHOTS = 32
WARMUP_ITERATIONS = 20  # or half of a shorter run


def resolve(
    config: Config, env: EnvTraits, sequence_lengths: Mapping[str, int], num_devices: int = 1
) -> Config:
    """Returns the config with a value for every setting in `AUTOMATIC` that applies to it.

    Args:
        sequence_lengths: By behavior, the steps that a gradient flows back through.
        num_devices: The number of devices that share the envs.
    """
    _check_sections(config, sequence_lengths, may_gain_behaviors=bool(env.agents_per_game))
    if config.ppo.stagger and not env.can_stagger:
        way_out = "Leave it out" + ("" if env.steps_in_python else ", or set env.max_episode_steps")
        raise UsageError(f"ppo.stagger needs a JAX env with a time limit, which it shortens once. {way_out}.")
    num_envs, steps = _choose_rollout_size(config, env, sequence_lengths, num_devices)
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
    episodes = config.eval.episodes or (100 if not env.can_copy else 10 if env.steps_in_python else 64)
    if (confirm_episodes := config.eval.confirm_episodes) is None:
        enough = min(4 * episodes, 40) if env.steps_in_python else min(10 * episodes, 128)
        confirm_episodes = max(episodes, enough) if env.can_copy else _ceil_div(episodes, 2)
    # A stopping rule saves more by looking often than the further episodes cost.
    has_rule = config.eval.stop_at_return is not None or config.eval.patience
    played = episodes if has_rule else episodes + confirm_episodes
    # Playing a step costs about a tenth of learning from it, except on the host, where the env is the cost.
    eval_cost = played * (env.max_episode_steps or 1000) * (10 if env.steps_in_python else 2)
    eval_cost *= env.can_copy  # any other env is scored by its training episodes
    iterations_per_eval = max(_ceil_div(iterations, _EVALUATIONS), _ceil_div(eval_cost, batch))
    settings = merged(
        config.model_dump(),
        {
            "env": {"num_envs": num_envs},
            "ppo": {"rollout_steps": steps},
            "eval": {
                "episodes": episodes,
                "confirm_episodes": confirm_episodes,
                "every_steps": config.eval.every_steps or iterations_per_eval * batch,
            },
            "logging": {
                "every_iterations": config.logging.every_iterations or _ceil_div(iterations, _LOGGED_ROWS)
            },
        },
    )
    if config.grow is not None and config.ppo.warmup_iterations is None:
        settings["ppo"]["warmup_iterations"] = min(WARMUP_ITERATIONS, iterations // 2)
    if config.self_play and not config.self_play.snapshot_every_steps:
        settings["self_play"]["snapshot_every_steps"] = _ceil_div(iterations, _SNAPSHOTS) * batch
    if config.self_play and config.self_play.best_by_pool is None:
        settings["self_play"]["best_by_pool"] = not config.eval.own_ranking()
    minibatch_steps = max(_power_of_two_below(config.total_steps / _MIN_MINIBATCHES), SMALLEST_MINIBATCH)
    for name, length in sequence_lengths.items():
        shape = BatchShape(num_envs, env.agents.get(name, 1), steps, length, num_devices)
        split = shape.split(config.for_behavior(name)[1], wanted=batch // minibatch_steps)
        # The first behavior's sizes go in `ppo`, and a behavior that needs others gets an override.
        for key, value in split.items():
            if settings["ppo"][key] is None and not (key == "minibatches" and config.ppo.minibatch_size):
                settings["ppo"][key] = value
            if settings["ppo"][key] != value or key in settings["behaviors"].get(name, {}).get("ppo", {}):
                settings = merged(settings, {"behaviors": {name: {"ppo": {key: value}}}})
    return Config(**settings)


def _check_sections(config: Config, behaviors: Collection[str], may_gain_behaviors: bool) -> None:
    for name, overrides in config.behaviors.items():
        if name not in behaviors and not may_gain_behaviors:
            raise UsageError(f"behaviors.{name} is not a behavior of this env. {suggest(name, behaviors)}")
        for key in overrides.ppo.keys() & {"rollout_steps", "stagger"}:
            raise UsageError(f"behaviors.{name} cannot have its own {key}. Set ppo.{key}.")
    if (eval_behavior := config.eval.behavior) and eval_behavior not in behaviors:
        hint = suggest(eval_behavior, behaviors)
        raise UsageError(f"eval.behavior={eval_behavior} is not a behavior of this env. {hint}")
    if all(config.behavior(name).frozen for name in behaviors):
        raise UsageError("Every behavior is frozen, so there is nothing to train. Set one's frozen to false.")
    for name in ("stop_at_return", "patience"):
        if not config.eval.enabled and getattr(config.eval, name) is not None:
            raise UsageError(f"eval.{name} needs evaluations. Set eval.enabled=true, or eval.{name}=null.")
    if config.self_play and config.self_play.best_by_pool and (setting := config.eval.own_ranking()):
        raise UsageError(
            f"{setting} does not apply to the games against the pool, which choose the best model. Leave it "
            "out, or set self_play.best_by_pool=false."
        )
    for name in ("episodes", "confirm_episodes"):
        if (count := getattr(config.eval, name) or 0) > MAX_EVAL_EPISODES:
            raise UsageError(f"eval.{name}={count:,} is past the limit of {MAX_EVAL_EPISODES:,}.")


def _choose_rollout_size(
    config: Config, env: EnvTraits, sequence_lengths: Mapping[str, int], num_devices: int
) -> tuple[int, int]:
    """Returns `env.num_envs` and `ppo.rollout_steps`, choosing those that are unset."""
    low, high = _HOST_BATCH_RANGE if env.steps_in_python else _BATCH_RANGE
    batch = min(max(_power_of_two_below(config.total_steps / _MIN_ITERATIONS), low), high)
    num_envs, steps = env.num_envs or config.env.num_envs, config.ppo.rollout_steps
    if num_envs is None:
        num_envs = _power_of_two_below(batch / (steps or 64))
        num_envs = min(max(num_envs, 1 if steps else 8), 16) if env.steps_in_python else num_envs
        num_envs = _ceil_div(num_envs, num_devices) * num_devices
    if steps is None:
        length, longest = math.lcm(*sequence_lengths.values()), 2048 if env.steps_in_python else 256
        # Envs that move in step would show a short rollout only one phase of their episodes.
        affordable = _power_of_two_below(config.total_steps / _MIN_ITERATIONS / num_envs)
        shortest = min(max(affordable, 8), 32) if config.ppo.stagger else 32
        steps = min(max(_power_of_two_below(batch / num_envs), shortest), longest)
        if env.agents_per_game:  # a game's step is one agent's decision, and each agent needs a run of them
            steps = max(steps, _power_of_two_below(max(32, length) * 2 * env.agents_per_game - 1))
        for name in sequence_lengths:
            if size := config.for_behavior(name)[1].minibatch_size:
                length = math.lcm(length, size // math.gcd(size, num_envs * env.agents.get(name, 1)))
                if length > steps and length * num_envs > config.total_steps:
                    raise UsageError(
                        f"ppo.minibatch_size={size} needs a batch of {length * num_envs:,} steps, which is "
                        f"more than total_steps={config.total_steps:,}. Try {SMALLEST_MINIBATCH}."
                    )
        steps = _ceil_div(steps, length) * length
    return num_envs, steps


def _power_of_two_below(x: float) -> int:
    """Returns the largest power of two that is at most `x`, and at least 1."""
    return 1 << max(int(x).bit_length() - 1, 0)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
