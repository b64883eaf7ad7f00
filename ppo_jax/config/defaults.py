"""Gives the settings that a user left out the defaults that suit the env.

The rules read the env's spaces, its time limit and the budget, and never its name. A stored run has a value
for every setting, so none of this applies to it. docs/defaults.md states each rule, and `bench.defaults`
measures them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.config.values import merged

# The settings that a rule here may choose.
FOLLOWING_THE_ENV = (
    *("network.hidden", "network.activation", "network.shared"),
    *("network.critic_only", "network.log_std_init"),
    *("ppo.optimizer", "ppo.learning_rate", "ppo.learning_rate_schedule", "ppo.stagger"),
    *("ppo.gamma", "ppo.gae_lambda", "ppo.entropy_coef", "ppo.std_half_life"),
)
_PLAIN = Config()
_LONG_EPISODE, _SEVERAL_HORIZONS, _LARGE_BUDGET = 1000, 3000, 1_000_000  # in steps
_WIDE_OBSERVATION = 256  # values
_MUON_INPUTS, _MUON_WIDTH = 1024, 256  # its cost grows with the cube of a layer's size
_OF_THE_LAYERS = {
    f"network.{key}"
    for key in ("hidden", "critic_hidden", "activation", "layer_norm", "critic_only", "encoder", "module")
}
_OF_COPYING = {"imitation.demos", "distill.teacher"}
_OF_THE_RATE = {"ppo.learning_rate", "ppo.learning_rate_schedule"}
_OF_THE_OPTIMIZER = {*_OF_THE_RATE, "ppo.optimizer", "ppo.optimizer_kwargs"}


@dataclass(frozen=True)
class EnvTraits:
    """The facts about an env that the defaults and the sizes of a run depend on.

    Attributes:
        steps_in_python: If so, a step costs more than learning from it.
        continuous_actions: The size of the largest behavior's action, or 0 if any action is discrete.
        has_images: Whether any behavior sees an image, which a CNN reads.
        vector_size: The inputs that the largest behavior's observation gives apart from its images.
        is_tabular: Whether each behavior's observation is one `Discrete` state.
        critic_only: The keys of the observation that the env means for the critic.
        settings: Those that the kind of env asks for, such as its model's profile.
        agents: For each behavior, the columns of its batch that one env fills.
        players: The agents of one env that take turns.
        has_groups: Whether the env gives groups.
        num_envs, can_copy, agents_per_game, sensor_networks: As in `EnvInfo`.
    """

    steps_in_python: bool
    continuous_actions: int
    max_episode_steps: int | None
    has_images: bool = False
    vector_size: int = 0
    is_tabular: bool = False
    critic_only: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    agents: Mapping[str, int] = field(default_factory=dict)
    players: int = 0
    has_groups: bool = False
    can_copy: bool = True
    num_envs: int | None = None
    agents_per_game: int | None = None
    sensor_networks: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)

    @property
    def can_stagger(self) -> bool:
        """Only a JAX env's time limit is applied by the trainer."""
        return bool(self.max_episode_steps) and not self.steps_in_python


def with_env_defaults(config: Config, env: EnvTraits) -> Config:
    """Returns the config with the env's defaults for the settings that it does not give."""
    config = with_sensor_networks(config, env.sensor_networks)
    settings = config.model_dump(exclude_unset=True)
    given = _given_to_any_behavior(settings)
    defaults = {"network": _network(config, env, given), "ppo": _ppo(config, env, given)}
    if _are_opponents(env, settings):
        defaults = merged(
            defaults, {"self_play": {}} | ({} if env.continuous_actions else _board_game(env, given))
        )
    defaults = merged(defaults, env.settings)
    has_memory = config.env.frame_stack > 1 or any(config.for_behavior(name)[0].memory for name in env.agents)
    if has_memory and defaults.get("export") == {"profile": "godot"}:  # whose plugin feeds no memory back
        del defaults["export"]
    return Config(**merged(defaults, settings))


def _are_opponents(env: EnvTraits, settings: Mapping[str, Any]) -> bool:
    """Players who take turns are taken for opponents, unless they have a group's reward to share."""
    is_turned_off = {**env.settings, **settings}.get("self_play", {}) is None
    has_two_sides = env.players >= 2 if len(env.agents) == 1 else env.players == len(env.agents) == 2
    return has_two_sides and not (env.has_groups or is_turned_off)


def _board_game(env: EnvTraits, given: set[str]) -> dict[str, Any]:
    """Without much entropy, two players settle on a few lines of play, and are lost outside them."""
    is_mlp = not (env.has_images or given & _OF_THE_LAYERS)
    return {
        "network": {"hidden": [128, 128], "activation": "relu"} if is_mlp else {},
        "ppo": {"entropy_coef": 0.2} if env.players == 2 and not given & _OF_COPYING else {},
    }


def with_sensor_networks(config: Config, asked: Mapping[str, Mapping[str, list[str]]]) -> Config:
    """Returns the config with each behavior's `entities` and `goal` from its sensors, where they are None.

    They stay None in `network`, so this holds for a behavior that appears in a stored run too.
    """
    behaviors = {}
    for name, keys in asked.items():
        network = config.for_behavior(name)[0]
        chosen = {key: leaves for key, leaves in keys.items() if getattr(network, key) is None}
        if [] in (network.hidden, network.critic_hidden):  # which leaves a goal no weights to choose
            chosen.pop("goal", None)
        if chosen and not (network.encoder or network.module):
            behaviors[name] = {"network": chosen}
    if not behaviors:
        return config
    return Config(**merged(config.model_dump(exclude_unset=True), {"behaviors": behaviors}))


def _given_to_any_behavior(settings: Mapping[str, Any]) -> set[str]:
    """Returns the keys, such as `ppo.gamma`, that have a value in their section or in any behavior's."""
    return {
        f"{section}.{key}"
        for sections in (settings, *settings.get("behaviors", {}).values())
        for section in ("network", "ppo", "imitation", "distill")
        for key, value in sections.get(section, {}).items()
        # Only a `hidden` or a `memory` that is empty says anything.
        if value is not None and (value not in ([], {}) or key in ("hidden", "critic_hidden", "memory"))
    }


def _network(config: Config, env: EnvTraits, given: set[str]) -> dict[str, Any]:
    network: dict[str, Any] = {}
    if env.critic_only and not config.network.shared:
        network["critic_only"] = list(env.critic_only)
    elif env.has_images and not env.vector_size and not given & {*_OF_THE_LAYERS, "network.goal"}:
        network |= {"hidden": [], "shared": True}  # a CNN ends in a dense layer of its own
    if env.vector_size > _WIDE_OBSERVATION and not given & {"network.encoder", "network.module"}:
        network["hidden"] = [128, 128]
    if env.continuous_actions > 1:
        # The noise's variance is a sum over the actions, which this keeps as for one.
        network["log_std_init"] = round(-math.log(env.continuous_actions) / 2, 3)
    return network


def _ppo(config: Config, env: EnvTraits, given: set[str]) -> dict[str, Any]:
    ppo: dict[str, Any] = {"stagger": env.can_stagger}
    is_muon = _affords_muon(config, env, given)
    if given & _OF_THE_OPTIMIZER:  # naming the one that the rule would choose leaves the rate as it is
        is_muon &= _optimizers(config, env) == {"muon"}
    elif is_muon:
        ppo["optimizer"] = "muon"
    # Copying moves the policy and its spread faster than PPO would, and must not be held back.
    if not given & _OF_COPYING:
        if _rate_may_follow_kl(config, env, given):  # which makes a higher one safe
            ppo |= {"learning_rate": 2e-3 if is_muon else 1.5e-3, "learning_rate_schedule": "adaptive_linear"}
        if env.continuous_actions and env.max_episode_steps:
            ppo["std_half_life"] = min(env.max_episode_steps, _LONG_EPISODE)
    if is_table := _learns_a_table(env, given):
        ppo["entropy_coef"] = 0.05
    if not given & {"ppo.gamma", "ppo.gae_lambda"}:  # they go together
        ppo |= _horizon(config, env) | ({"gae_lambda": 0.8} if is_table else {})
    if env.continuous_actions > 1:  # the entropy is a sum over the actions too
        ppo["entropy_coef"] = round(_PLAIN.ppo.entropy_coef / env.continuous_actions, 5)
    return ppo


def _learns_a_table(env: EnvTraits, given: set[str]) -> bool:
    """No state then says anything of another, so each must be explored, and its value can be exact."""
    return env.is_tabular and not (env.continuous_actions or given & {"network.memory", *_OF_COPYING})


def _optimizers(config: Config, env: EnvTraits) -> set[str]:
    return {config.for_behavior(name)[1].optimizer for name in env.agents or [""]}


def _rate_may_follow_kl(config: Config, env: EnvTraits, given: set[str]) -> bool:
    """A rate that the user gave is not to be scaled, and a `target_kl` is meant to stop an update."""
    has_own_optimizer = any(":" in name for name in _optimizers(config, env))
    return not (has_own_optimizer or given & {*_OF_THE_RATE, "ppo.target_kl", "network.memory"})


def _affords_muon(config: Config, env: EnvTraits, given: set[str]) -> bool:
    """Muon learns continuous control from fewer steps, which pays where those cost more than it does."""
    networks = [config.for_behavior(name)[0] for name in env.agents or [""]]
    widest = max((width for x in networks for width in (*x.hidden, *(x.critic_hidden or ()))), default=0)
    is_mlp = not (env.has_images or given & {"network.encoder", "network.module", "network.memory"})
    is_small = env.vector_size <= _MUON_INPUTS and widest <= _MUON_WIDTH
    return env.steps_in_python and env.continuous_actions > 0 and is_mlp and is_small


def _horizon(config: Config, env: EnvTraits) -> dict[str, float]:
    """A long horizon adds variance, as each continuous action does, and many steps offset that."""
    steps_of_each_env = config.total_steps / (env.num_envs or config.env.num_envs or 1)
    if config.total_steps < _LARGE_BUDGET or steps_of_each_env < _SEVERAL_HORIZONS:
        return {}
    limit = env.max_episode_steps or 0
    if not env.continuous_actions:
        return {"gamma": 0.997} if limit >= _LONG_EPISODE // 2 else {}
    has_long_rollouts = env.steps_in_python  # which a long horizon needs
    if limit < _LONG_EPISODE or env.continuous_actions > 3 or not has_long_rollouts:
        return {}
    return {"gamma": 0.999, "gae_lambda": 0.995} if env.continuous_actions <= 2 else {"gamma": 0.995}
