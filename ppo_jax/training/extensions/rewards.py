"""Turns the entries of `rewards` into a behavior's `RewardMixer`."""

from collections.abc import Mapping
from typing import Any

import jax

from ppo_jax import spaces
from ppo_jax.algo.rewards.curiosity import Curiosity
from ppo_jax.algo.rewards.gail import Gail
from ppo_jax.algo.rewards.mixer import RewardMixer
from ppo_jax.algo.rewards.rnd import Rnd
from ppo_jax.algo.rewards.signal import ObsMoments, RewardSignal, SignalInputs, Transitions
from ppo_jax.config.extensions import BuiltInSignalConfig, CustomSignalConfig, GailConfig
from ppo_jax.config.schema import Config, ImitationConfig
from ppo_jax.demos import dataset
from ppo_jax.envs.simulators import unity_kwargs
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy
from ppo_jax.training.extensions import user_code
from ppo_jax.utils.collectives import Collectives


class CustomSignal(RewardSignal):
    """Calls a user's `reward(batch)`, or an object's `init`, `reward` and `loss`."""

    def __init__(self, name: str, settings: CustomSignalConfig, policy: Policy) -> None:
        super().__init__(name, settings)
        self._policy, self._setting = policy, f"rewards.{name}"
        self._code = user_code.load(settings.source, self._setting, settings.model_extra or {})
        self.learns = hasattr(self._code, "reward")
        if self.learns and not (hasattr(self._code, "init") and hasattr(self._code, "loss")):
            raise UsageError(
                f"{self._setting} needs init(key, batch), reward(params, batch) and loss(params, batch). A "
                "reward that learns nothing is a function of the batch."
            )

    def init(self, key: jax.Array, moments: ObsMoments, example: Transitions) -> Any:
        return self._code.init(key, self._nested(example)) if self.learns else None

    def reward(self, params: Any, moments: ObsMoments, batch: Transitions) -> jax.Array:
        nested = self._nested(batch)
        reward = self._code.reward(params, nested) if self.learns else self._code(nested)
        hint = f"Return one number for each of the batch's {len(batch.reward)} rows."
        return user_code.check_shape(reward, batch.reward.shape, self._setting, hint)

    def loss(
        self, params: Any, moments: ObsMoments, batch: Transitions, data: Any, key: jax.Array
    ) -> jax.Array:
        loss = self._code.loss(params, self._nested(batch))
        return user_code.check_shape(loss, (), f"The loss of {self._setting}", "Return one number.")

    def check(self, example: Transitions) -> None:
        """Traces the user's code, and raises UsageError for a mistake in it."""

        def run(key: jax.Array) -> None:
            self.reward(params := self.init(key, {}, example), {}, example)
            if params is not None:
                jax.grad(self.loss)(params, {}, example, None, key)

        with user_code.explaining(self._setting):
            jax.eval_shape(run, jax.random.key(0))

    def _nested(self, batch: Transitions) -> Transitions:
        spec = self._policy.spec
        return batch._replace(
            obs=spaces.unflatten(spec.observation_space, batch.obs, "obs"),
            next_obs=spaces.unflatten(spec.observation_space, batch.next_obs, "obs"),
            action=spaces.unflatten(spec.action_space, self._policy.actions.to_env(batch.action), "action"),
        )


def reward_mixer(
    config: Config,
    behavior: str,
    policies: Mapping[str, Policy],
    collectives: Collectives,
    time_limit: int | None = None,
) -> tuple[RewardMixer | None, dict[str, Any]]:
    """Returns a behavior's mixer, or None if the env's reward is all, and the signals' data.

    Args:
        time_limit: The env's, which tells GAIL which of its demonstrations were truncated.
    """
    entries: dict[str, Any] = {
        name: entry
        for name, entry in sorted(config.rewards.items())
        if user_code.applies_to(behavior, entry["behavior"], policies, f"rewards.{name}")  # type: ignore[arg-type]
    }
    env_strength = entries.pop("extrinsic", {"strength": 1.0})["strength"]
    if config.behavior(behavior).frozen or (not entries and env_strength == 1):
        return None, {}
    if not any([env_strength, *(entry["strength"] for entry in entries.values())]):
        raise UsageError(
            "Every entry of rewards has strength 0, so there is nothing to learn from. Raise one."
        )
    policy, several = policies[behavior], len(policies) > 1
    inputs, signals, data = SignalInputs(policy), list[RewardSignal](), {}
    for name, entry in entries.items():
        if name == "curiosity":
            width = sum(policy.actions.branches) + policy.actions.size
            signals.append(Curiosity(BuiltInSignalConfig(**entry), inputs, width))
        elif name == "rnd":
            signals.append(Rnd(BuiltInSignalConfig(**entry), inputs))
        elif name == "gail":
            imitation = config.imitation_for(behavior)
            signals.append(Gail(GailConfig(**entry), inputs, imitation.gail_baseline))
            demos = ImitationConfig(demos=entry["demos"], clip_actions=imitation.clip_actions)
            _, data[name] = dataset.load(
                policy, demos, behavior if several else None, time_limit, unity_kwargs(config.env)
            )
        else:
            signals.append(CustomSignal(name, CustomSignalConfig(**entry), policy))
    mixer = RewardMixer(behavior, policy, signals, env_strength, collectives, f"{behavior}/" * several)
    for signal in signals:
        if isinstance(signal, CustomSignal):
            signal.check(mixer.example(user_code.example_obs(policy)))
    return mixer, data
