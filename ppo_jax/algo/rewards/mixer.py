"""The hook that trains a behavior's reward signals, and adds them to the env's reward."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import any_non_finite
from ppo_jax.algo.minibatches import as_rows
from ppo_jax.algo.rewards import baseline
from ppo_jax.algo.rewards.signal import ObsMoments, RewardSignal, SignalInputs, Transitions
from ppo_jax.algo.state import AgentState, TrainState, stream_key
from ppo_jax.algo.trajectory import Rollout, Trajectory, where_rows
from ppo_jax.policy import normalizer, outliers
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED, Collectives


class SignalState(NamedTuple):
    """What one signal has learned. Its `stats` are the last mean reward and loss."""

    params: Any
    opt_state: Any
    bonus_moments: Moments  # of the deviations of a bonus from its mean in each rollout
    stats: jax.Array


class MixerState(NamedTuple):
    """The state of a `RewardMixer`."""

    signals: dict[str, SignalState]
    obs_moments: ObsMoments
    discounted_return: jax.Array  # [agents], of the mixed reward, for its normalizer
    recent: baseline.RecentEpisodes | None  # if a signal has a baseline


class RewardMixer(IterationHook):
    """Gives one behavior's learner a weighted sum of the env's reward and the signals'.

    Args:
        prefix: Of its keys in the logs.
    """

    def __init__(
        self,
        behavior: str,
        policy: Policy,
        signals: Sequence[RewardSignal],
        env_strength: float,
        collectives: Collectives,
        prefix: str = "",
    ) -> None:
        self.name = f"rewards_{behavior}"
        self._logged = {  # by key in the logs, a signal and a place in its `stats`
            f"{prefix}{signal.name}_{stat}": (signal.name, index)
            for signal in signals
            for index, stat in enumerate(("reward", "loss") if signal.learns else ("reward",))
        }
        self.metric_names = tuple(self._logged)
        self._behavior, self._policy, self._inputs = behavior, policy, SignalInputs(policy)
        self._signals, self._env_strength, self._collectives = signals, env_strength, collectives

    def init(self, state: TrainState) -> MixerState:
        agents, moments = state.agents[self._behavior], self._inputs.empty_moments()
        example, signals = self.example(agents.observation.obs), {}
        for signal in self._signals:
            params = signal.init(stream_key(state, f"{self.name} {signal.name} init"), moments, example)
            opt_state = None if params is None else optax.adam(signal.settings.learning_rate).init(params)
            signals[signal.name] = SignalState(params, opt_state, normalizer.empty_moments(()), jnp.zeros(2))
        has_baseline = any(signal.has_baseline for signal in self._signals)
        recent = baseline.first_episodes(len(agents.memory)) if has_baseline else None
        return MixerState(signals, moments, jnp.zeros(len(agents.memory)), recent)

    def example(self, obs: Mapping[str, jax.Array]) -> Transitions:
        """Returns transitions that have these observations, and zeros for all else."""
        rows, layout = len(next(iter(obs.values()))), self._policy.actions
        action = Action(jnp.zeros((rows, len(layout.branches)), jnp.int32), jnp.zeros((rows, layout.size)))
        return Transitions(dict(obs), action, dict(obs), jnp.zeros(rows), *jnp.zeros((2, rows), bool))

    def env_axes(self) -> Any:
        return MixerState(REPLICATED, REPLICATED, discounted_return=FIRST_AXIS, recent=REPLICATED)

    def shape_rewards(
        self, hook_state: MixerState, state: TrainState, rollouts: dict[str, Rollout], traced: TracedInputs
    ) -> tuple[MixerState, dict[str, Rollout]]:
        rollout, collectives = rollouts[self._behavior], self._collectives
        trajectory = rollout.trajectory
        steps = _transitions(trajectory, state.agents[self._behavior])
        active = trajectory.active
        rows = jax.tree.map(as_rows, steps)
        moments = self._inputs.update_moments(hook_state.obs_moments, rows.obs, active.ravel(), collectives)
        recent = hook_state.recent and baseline.add_rollout(hook_state.recent, rollout, active, collectives)
        gamma = traced.behaviors[self._behavior].hyperparams.gamma

        total, signals = self._env_strength * trajectory.reward, {}
        for signal in self._signals:
            old, counted = hook_state.signals[signal.name], active & ~(trajectory.ended & signal.is_bonus)
            reward, mean, bonus_moments = self._pay(signal, old, moments, steps, counted)
            data: Any = traced.aux_data.get(self._behavior, {}).get(signal.name)
            if recent and signal.has_baseline:
                highest, ends = collectives.pmax(reward.max()), data.terminated.mean()
                reward -= counted * baseline.baseline(mean, highest, recent, ends, self._env_strength, gamma)
            total += signal.settings.strength * reward
            key = stream_key(state, f"{self.name} {signal.name}")
            params, opt_state, loss = self._train(signal, old, moments, rows, counted.ravel(), data, key)
            signals[signal.name] = SignalState(params, opt_state, bonus_moments, jnp.stack([mean, loss]))

        # A signal that has learned a NaN spoils this rollout already, so that its update is undone with it.
        learned = moments, [(signal.params, signal.bonus_moments) for signal in signals.values()]
        total = jnp.where(any_non_finite(learned), jnp.nan, total)

        def discount(so_far: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            so_far = gamma * so_far + step[0]
            return jnp.where(step[1], 0.0, so_far), so_far

        scale = state.learners[self._behavior].weights.return_moments
        limited = outliers.limited_rewards(scale, total, trajectory.ended, active, gamma, collectives)
        discounted, returns = jax.lax.scan(
            discount, hook_state.discounted_return, (limited, trajectory.ended)
        )
        shaped = _with_group_rewards_scaled(rollout, self._env_strength)
        shaped = shaped._replace(trajectory=shaped.trajectory._replace(reward=total), running_returns=returns)
        return MixerState(signals, moments, discounted, recent), rollouts | {self._behavior: shaped}

    def end_iteration(
        self, hook_state: MixerState, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[MixerState, dict[str, jax.Array]]:
        return hook_state, {key: hook_state.signals[name].stats[i] for key, (name, i) in self._logged.items()}

    def _pay(
        self,
        signal: RewardSignal,
        old: SignalState,
        moments: ObsMoments,
        steps: Transitions,
        counted: jax.Array,
    ) -> tuple[jax.Array, jax.Array, Moments]:
        """Returns a signal's reward `[steps, agents]`, its mean before any scaling, and its new moments."""
        reward = jax.lax.map(lambda step: signal.reward(old.params, moments, step), steps)
        mean, bonus_moments = self._collectives.average(reward, counted), old.bonus_moments
        if signal.is_bonus:
            reward -= mean
            # The scale is that of the whole run, so that the bonus fades as the errors do.
            bonus_moments = normalizer.update(
                bonus_moments, reward.ravel(), counted.ravel(), self._collectives
            )
            reward /= normalizer.reward_scale(bonus_moments)
        return jnp.where(counted, reward, 0.0), mean, bonus_moments

    def _train(
        self,
        signal: RewardSignal,
        old: SignalState,
        moments: ObsMoments,
        rows: Transitions,
        counted: jax.Array,
        data: Any,
        key: jax.Array,
    ) -> tuple[Any, Any, jax.Array]:
        """Takes Adam steps on random batches of the counted rows. Returns the mean loss too."""
        if old.params is None:
            return None, None, jnp.float32(jnp.nan)
        settings, collectives = signal.settings, self._collectives
        optimizer = optax.adam(settings.learning_rate)
        rows_key, loss_key = jax.random.split(collectives.keys(key, 1)[0])
        shape = (settings.updates, max(settings.batch_size // collectives.count, 1))
        batches = jax.random.choice(rows_key, len(counted), shape, p=counted.astype(jnp.float32))

        def update(carry: tuple[Any, Any], inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
            (params, opt_state), (chosen, key) = carry, inputs
            batch = jax.tree.map(lambda x: x[chosen], rows)
            loss, gradient = collectives.pmean(
                jax.value_and_grad(
                    lambda params: counted.any() * signal.loss(params, moments, batch, data, key)
                )(params)
            )
            updates, opt_state = optimizer.update(gradient, opt_state)
            return (optax.apply_updates(params, updates), opt_state), loss

        keys = jax.random.split(loss_key, settings.updates)
        (params, opt_state), losses = jax.lax.scan(update, (old.params, old.opt_state), (batches, keys))
        return params, opt_state, losses.mean()


def _with_group_rewards_scaled(rollout: Rollout, strength: float) -> Rollout:
    if rollout.groups and rollout.groups.reward is not None:
        return rollout._replace(groups=rollout.groups._replace(reward=strength * rollout.groups.reward))
    if (reward := rollout.trajectory.group_reward) is not None:
        return rollout._replace(trajectory=rollout.trajectory._replace(group_reward=strength * reward))
    return rollout


def _transitions(trajectory: Trajectory, agents: AgentState) -> Transitions:
    """Returns a rollout as transitions `[steps, agents, ...]`. `agents` are as it left them."""
    obs = trajectory.observation.obs
    following = jax.tree.map(
        lambda x, last: jnp.concatenate([x[1:], last[None]]), obs, agents.observation.obs
    )
    next_obs = jax.vmap(where_rows)(trajectory.ended, obs, following)
    return Transitions(
        obs, trajectory.action, next_obs, trajectory.reward, trajectory.terminated, trajectory.truncated
    )
