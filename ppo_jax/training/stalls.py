"""Names the cause of a run that has not learned, where its own log shows one, and the setting to change."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ppo_jax.config.batch_shape import counted_ppo
from ppo_jax.config.resolve import SMALLEST_MINIBATCH
from ppo_jax.config.schema import Config, PPOConfig
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import Row

_FEW_GRADIENT_STEPS, _FEW_ITERATIONS = 1000, 10
_FEW_RETURNS = 8  # logged ones, which show no trend
_COLLAPSED_STD, _EXPLODED_STD = 0.02, 3.0  # where the bounds of an action are -1 and 1
_COLLAPSED_ENTROPY = 0.02  # of discrete actions, as a share of the first row's
_NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2  # with a standard deviation of 1


def causes(rows: Sequence[Row], last: Checkpoint) -> list[str]:
    """Returns a few sentences for each cause, given the log and the last checkpoint of a run at its budget.

    Self-play and a curriculum hold the return level while the policy learns, so they get none.
    """
    config, found = last.config(), list[str]()
    if config.self_play or config.curriculum:
        return found
    for name, spec in last.specs().items():
        if config.behavior(name).frozen or config.imitation_for(name).only:
            continue
        prefix = f"{name}/" * (len(last.record.behaviors) > 1)
        returns, entropies = (
            [x for row in rows if (x := row.get(prefix + key)) is not None]
            for key in ("episode_return", "entropy")
        )
        agents = last.record.agents[name]
        ppo, actions = counted_ppo(config, name, agents), ActionLayout(spec.action_space)
        of_behavior = [
            *(_no_reward(returns, actions, config, agents) or _spread(returns, entropies, actions, ppo)),
            *_few_updates(returns, ppo, last, name),
        ]
        found += [f"{name}: {text}" if prefix else text for text in of_behavior]
    return found


def _no_reward(returns: Sequence[float], actions: ActionLayout, config: Config, agents: int) -> list[str]:
    """A constant return above 0 may be a task that was solved from the start."""
    if len(returns) < 2 or returns[0] > 0 or not math.isclose(min(returns), max(returns), rel_tol=1e-5):
        return []
    explores = config.rewards.keys() & {"rnd", "curiosity"}
    ways = ["'rewards.rnd={}'"] * (not explores) + ["ppo.noise_correlation=0.9"] * bool(actions.size)
    seen = "no reward was ever seen" if returns[0] == 0 else "no episode did better than another"
    may_cancel = returns[0] == 0 and agents > 1
    return [
        f"Every logged return is {returns[0]:.5g}, so {seen}{', or the rewards cancel' * may_cancel}. "
        + "If the agents are opponents, start a new run with 'self_play={}'. " * may_cancel
        + "To reach the reward, raise total_steps, or start a new run with "
        f"{', '.join([*ways, 'a curriculum'])} or imitation.demos."
    ]


def _spread(
    returns: Sequence[float], entropies: Sequence[float], actions: ActionLayout, ppo: PPOConfig
) -> Iterator[str]:
    if len(returns) < _FEW_RETURNS or not entropies:
        return
    # Where acting has a cost, a policy that has given up earns more than a random one, and exactly nothing.
    has_given_up = max(returns) <= 0 and abs(returns[-1]) < 1e-3 * abs(returns[0])
    if _has_risen(returns) and not (has_given_up and actions.size):
        return
    stall = "The return ended at about 0" if has_given_up else "The return did not rise"
    if not actions.size:
        if entropies[-1] < _COLLAPSED_ENTROPY * entropies[0]:
            yield (
                f"{stall}, and the entropy collapsed from {entropies[0]:.2g} to {entropies[-1]:.2g}. "
                "Raise ppo.entropy_coef, or lower ppo.learning_rate."
            )
        return
    # Beside discrete actions, whose part of the entropy is not logged, these are the two bounds.
    high, low = (
        (entropies[-1] - discrete) / actions.size - _NORMAL_ENTROPY
        for discrete in (0.0, sum(map(math.log, actions.branches)))
    )
    if high < math.log(_COLLAPSED_STD):
        yield (
            f"{stall}, and the spread of the actions collapsed to {math.exp(high):.1g}. "
            + "That is fine if no return can be higher. " * bool(has_given_up)
            + "To explore for longer, start a new run with a higher network.log_std_init, ppo.std_half_life "
            "or ppo.noise_correlation."
        )
    elif low > math.log(_EXPLODED_STD):
        setting = "ppo.entropy_coef" if ppo.entropy_coef else "network.log_std_init or ppo.learning_rate"
        yield (
            f"{stall}, and the spread of the actions exploded to {math.exp(min(low, 700)):.2g}, where their "
            f"bounds are -1 and 1. Start a new run with a lower {setting}."
        )


def _few_updates(returns: Sequence[float], ppo: PPOConfig, last: Checkpoint, behavior: str) -> Iterator[str]:
    assert ppo.minibatches
    iterations, quarter = last.record.iteration, len(returns) // 4
    steps = iterations * ppo.epochs * ppo.minibatches
    if steps >= _FEW_GRADIENT_STEPS and iterations >= _FEW_ITERATIONS:
        return
    if len(returns) >= _FEW_RETURNS and _has_risen(returns):
        first, earlier, late = map(
            np.mean, (returns[:3], returns[-2 * quarter : -quarter], returns[-quarter:])
        )
        if late - earlier < (late - first) / 10:
            return  # it has learned, and levelled off
    minibatch = last.step // iterations * last.record.agents[behavior] // ppo.minibatches
    ways = [f"set ppo.minibatch_size={SMALLEST_MINIBATCH}"] * (minibatch > SMALLEST_MINIBATCH)
    ways += ["lower env.num_envs or ppo.rollout_steps"] * (iterations < _FEW_ITERATIONS or not ways)
    yield (
        f"The budget gave too few updates: {steps:,} gradient steps in {iterations:,} "
        f"iteration{'s' * (iterations > 1)}. Raise total_steps, or {' and '.join(ways)}."
    )


def _has_risen(returns: Sequence[float]) -> bool:
    """Returns whether the last quarter of the returns is above the first three, by more than its noise."""
    late = returns[-(len(returns) // 4) :]
    return bool(np.mean(late) - np.mean(returns[:3]) > 2 * np.std(late))
