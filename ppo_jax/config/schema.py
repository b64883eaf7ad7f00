"""Defines every setting, with its type, range and default. docs/settings.md explains each.

A size that is None here is chosen by `config.resolve`, from the env and the step budget.
"""

import itertools
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PrivateAttr,
    WrapValidator,
)

from ppo_jax.config import extensions, objects
from ppo_jax.config.curriculum import Lesson, SampledParams
from ppo_jax.config.errors import validated
from ppo_jax.config.places import Places
from ppo_jax.config.section import (
    Count,
    Flag,
    Fraction,
    Integer,
    NonNegative,
    Number,
    Positive,
    Section,
    Seed,
    as_list,
)
from ppo_jax.config.values import SettingError, to_plain
from ppo_jax.errors import suggest
from ppo_jax.utils import variables

Schedule = Literal["constant", "linear", "cosine"]
_MINIBATCH_KEYS = ("minibatches", "minibatch_size")  # two ways to say one thing
Reduction = Literal["sum", "mean", "last", "max"]  # of a metric over an episode


def _with_reductions(value: Any) -> Any:
    """Converts a list of metrics to a dict, in which each has its usual reduction."""
    names = [value] if isinstance(value, str) else value
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return {name: "last" if name == "is_success" else "sum" for name in names} if is_list else value


def _flag_or_auto(value: Any) -> Any:
    if not (isinstance(value, bool) or value == "auto"):
        raise ValueError("it must be auto, true or false")
    return value


class EnvConfig(Section):
    """The `env` section says which env to train in, and how to build and run it."""

    id: str | None = None
    num_envs: Count | None = None
    max_episode_steps: Count | None = None
    kwargs: dict[str, JsonValue] = {}
    params: dict[str, JsonValue] = {}
    wrappers: list[JsonValue] = []  # each `pkg.mod:Name` or `{pkg.mod:Name: {argument: value}}`
    randomize: Flag = True
    frame_stack: Annotated[Count, Field(le=64)] = 1
    metrics: Annotated[dict[str, Reduction], BeforeValidator(_with_reductions)] = {}
    exclusive: Flag = False
    workers: Annotated[Integer, Field(ge=0)] | None = None
    timeout_seconds: Positive | None = 120.0
    max_fault_rate: Fraction = 0.1

    def allowed_fault_rate(self) -> float:
        """An exclusive env may be a real robot, which must not be driven on after a fault."""
        return 0.0 if self.exclusive else self.max_fault_rate


def _index_as_text(value: Any) -> Any:
    """Converts an index to text, since the parts of a Tuple space are named by number."""
    return str(value) if type(value) is int else value


LeafKey = Annotated[str, BeforeValidator(_index_as_text)]  # names a part of the observation


def _check_normalization(value: Any) -> Any:
    """Refuses a bad entry of `network.obs_normalization` with one message, and not one for each type."""
    if isinstance(value, dict):
        raise ValueError("write a nested leaf as one dotted key, as in obs_normalization={arm.joints: false}")
    is_axes = isinstance(value, list) and all(type(axis) is int for axis in value)
    if not (value is None or isinstance(value, bool) or is_axes):
        raise ValueError("write true, false, or the axes that share their statistics, as in [0]")
    return value


# Whether a leaf of the observation is normalized, or the axes that share its statistics. None is the default.
Normalization = Annotated[bool | list[int] | None, BeforeValidator(_check_normalization)]


class MemoryConfig(Section):
    """The `network.memory` section adds a recurrent layer to the networks."""

    cell: Literal["gru", "lstm", "mingru"] = "gru"
    size: Count = 64
    sequence_length: Count = 16
    position: Literal["last", "first"] = "last"


class NetworkConfig(Section):
    """The `network` section describes the actor and the critic."""

    hidden: list[Count] = [64, 64]
    critic_hidden: list[Count] | None = None
    activation: Literal["tanh", "relu", "elu", "swish"] = "tanh"
    layer_norm: Flag = False
    shared: Flag = False
    cnn: Literal["auto", "nature", "small", "resnet", "none"] = "auto"
    cnn_width: Count | None = None
    channels: Literal["auto", "first", "last"] = "auto"
    encoder: str | None = None
    encoder_kwargs: dict[str, JsonValue] = {}
    module: str | None = None
    module_kwargs: dict[str, JsonValue] = {}
    memory: MemoryConfig | None = None
    critic_only: list[LeafKey] = []
    entities: list[LeafKey] | None = None  # None leaves these two to a game's sensors
    goal: list[LeafKey] | None = None
    obs_normalization: dict[str, Normalization] = {}
    obs_clip: Positive | None = 10.0
    keep_symmetry: Flag = True
    critic_head_gain: NonNegative = 0.01
    log_std_init: Number = 0.0
    state_dependent_std: Flag = False
    squash: Flag = False


# A named schedule, or the address of an optax schedule.
RateSchedule = Annotated[
    Literal["constant", "linear", "cosine", "adaptive", "adaptive_linear"],
    WrapValidator(lambda value, check: value if isinstance(value, str) and ":" in value else check(value)),
    PlainSerializer(str),
]


class PPOConfig(Section):
    """The `ppo` section holds the batch sizes and the hyperparameters of PPO."""

    rollout_steps: Count | None = None
    epochs: Count = 4
    minibatches: Count | None = None
    minibatch_size: Count | None = None
    shuffle_block: Count | None = None
    stagger: Flag = False
    optimizer: str = "adam"
    optimizer_kwargs: dict[str, JsonValue] = {}
    learning_rate: NonNegative = 1e-3
    learning_rate_schedule: RateSchedule = "linear"
    warmup_iterations: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    entropy_coef: NonNegative = 0.01
    entropy_schedule: Schedule = "constant"
    value_coef: NonNegative = 0.5
    value_clip: Positive | None = None
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None
    noise_correlation: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    std_half_life: Count | None = None
    time_horizon: Count | None = None
    critic: Literal["auto", "own", "group"] = "auto"
    center_critic: Flag = True
    normalize_advantage: Flag = True
    normalize_obs: Flag = True
    normalize_reward: Flag = True

    @property
    def rate_follows_kl(self) -> bool:
        return self.learning_rate_schedule in ("adaptive", "adaptive_linear")


def yielding_minibatches(base: Any, over: Any, section: str = "") -> Any:
    """Returns the settings `base`, less each number or size of minibatches for which `over` gives the other.

    Args:
        section: The name of the section that both are, if they are not whole configs.
    """
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return base
    if section != "ppo":
        return {name: yielding_minibatches(part, over.get(name), name) for name, part in base.items()}
    replaced = [key for key, other in itertools.permutations(_MINIBATCH_KEYS) if over.get(other) is not None]
    return {key: value for key, value in base.items() if key not in replaced}


class ImitationConfig(Section):
    """The `imitation` section sets up behavioral cloning from demonstrations."""

    demos: Annotated[list[str], BeforeValidator(as_list)] = []
    only: Flag = False
    warm_start: Annotated[Integer, Field(ge=0, lt=2**31)] = 1000
    coef: NonNegative = 0.1
    decay_steps: Count | None = None
    batch_size: Annotated[Count, Field(le=2**20)] = 256
    clip_actions: Flag = False
    gail_baseline: Flag = True


class DistillConfig(Section):
    """The `distill` section trains the policy to act as another run's does."""

    teacher: str | None = None
    behavior: str | None = None
    obs: Places = {}
    only: Flag = False
    coef: NonNegative = 1.0
    schedule: Schedule = "linear"
    decay_steps: Count | None = None


def _two_sides(sides: list[list[str]]) -> list[list[str]]:
    names = [name for side in sides for name in side]
    if sides and not (len(sides) == 2 and all(sides) and len(set(names)) == len(names)):
        raise ValueError("give two sides with different behaviors, as in [hunter, runner] or [[a, b], [c]]")
    return sides


class SelfPlayConfig(Section):
    """The `self_play` section trains each side of a game against snapshots of the other."""

    behavior: str | None = None
    sides: Annotated[list[Annotated[list[str], BeforeValidator(as_list)]], AfterValidator(_two_sides)] = []
    pool_size: Annotated[Count, Field(le=256)] = 8
    snapshot_every_steps: Count | None = None
    latest_share: Fraction = 0.5
    best_by_pool: Flag | None = None
    priority: Annotated[NonNegative, Field(le=16)] = 2.0
    swap_every_steps: Count | None = None
    side_change_steps: Count | None = None
    first_rating: Annotated[Number, Field(ge=-1e5, le=1e5)] = 1200.0


class CheckpointConfig(Section):
    """The `checkpoint` section says how often to save, and which checkpoints to keep."""

    every_steps: Count | None = None
    every_seconds: Positive | None = 60.0
    keep_last: Count = 5
    keep_best: Annotated[Integer, Field(ge=0)] = 1
    mirror: str | None = None

    def mirror_url(self) -> str | None:
        """Returns `mirror` with its variables expanded."""
        return variables.expanded(self.mirror, "checkpoint.mirror")


class EvalConfig(Section):
    """The `eval` section sets up evaluation during training, and early stopping."""

    enabled: Flag = True
    every_steps: Count | None = None
    episodes: Count | None = None
    confirm_episodes: Annotated[Integer, Field(ge=0)] | None = None
    seed: Seed = 0
    sample: Annotated[Flag | Literal["auto"], BeforeValidator(_flag_or_auto)] = "auto"
    behavior: str | None = None
    params: SampledParams = {}
    metric: str = "episode_return"
    minimize: Flag = False
    stop_at_return: Number | None = None
    patience: Count | None = None
    min_delta: NonNegative = 0.0

    def own_ranking(self) -> str | None:
        """Returns a setting which says that the plain episodes are to rank checkpoints, if there is one."""
        given = {
            "metric": self.metric != "episode_return",
            "minimize": self.minimize,
            "stop_at_return": self.stop_at_return is not None,
            "confirm_episodes": self.confirm_episodes == 0,
        }
        return next((f"eval.{name}" for name, is_given in given.items() if is_given), None)


class ExportConfig(Section):
    """The `export` section says which kinds of ONNX model to publish."""

    profile: Literal["default", "unity", "godot"] = "default"  # the default models are published either way
    history: Annotated[Integer, Field(ge=0, le=1000)] = 20


class WandbConfig(Section):
    """The `logging.wandb` section sends the logs to Weights & Biases."""

    project: str = "ppo_jax"
    entity: str | None = None
    mode: Literal["online", "offline"] = "online"


class LoggingConfig(Section):
    """The `logging` section says how often metrics are logged, and where."""

    every_iterations: Count | None = None
    tensorboard: Flag = True
    wandb: WandbConfig | None = None


class BehaviorConfig(Section):
    """One behavior's settings. Each dict overrides the section of its name."""

    network: dict[str, JsonValue] = {}
    ppo: dict[str, JsonValue] = {}
    imitation: dict[str, JsonValue] = {}
    distill: dict[str, JsonValue] = {}
    frozen: Flag = False
    total_steps: Count | None = None
    init_from: str | None = None
    grow: Places | None = None


@dataclass(frozen=True)
class Origin:
    """Says where a config was loaded from.

    Attributes:
        name: The preset's name, or the file's stem.
        preset: For a preset, those of its settings that no override replaced, by dotted key.
    """

    name: str
    preset: dict[str, Any] | None = None


def _completed(section: str, name: Any, entry: Any) -> dict[str, Any]:
    """Checks an entry of `losses` or `rewards`, and fills in its defaults."""
    built_in = extensions.BUILT_IN_REWARDS if section == "rewards" else {}
    has_source = isinstance(entry, dict) and "source" in entry
    if not re.fullmatch(r"\w{1,64}", str(name)) or (has_source and name in built_in):
        raise SettingError(
            f"{section} has an entry that would be called {name}, which is taken or is not one word. "
            f"Name it yourself: {section}: {{my_name: {{source: file.py:Name}}}}.",
            (section,),
        )
    if name not in built_in and not has_source and isinstance(entry, dict):
        hint = f"{suggest(name, built_in)} " if built_in else ""
        raise SettingError(
            f"{section}.{name} is not built in. {hint}Your own is file.py:Name.", (section, name)
        )
    model = built_in.get(name) or (extensions.CustomSignalConfig if built_in else extensions.LossConfig)
    return validated(model, to_plain(entry, (section, name)), (section, name)).model_dump()


class Config(Section):
    """All settings of a run. Give sections as dicts: `Config(ppo={"gamma": 0.999})`."""

    seed: Seed = 0
    total_steps: Count = 2_000_000
    env: EnvConfig = EnvConfig()
    network: NetworkConfig = NetworkConfig()
    ppo: PPOConfig = PPOConfig()
    losses: dict[str, dict[str, JsonValue]] = {}  # each a complete `LossConfig`
    rewards: dict[str, dict[str, JsonValue]] = {}
    imitation: ImitationConfig = ImitationConfig()
    distill: DistillConfig = DistillConfig()
    grow: Places | None = None  # None unless the run starts from trained weights
    self_play: SelfPlayConfig | None = None
    curriculum: Annotated[list[Lesson], BeforeValidator(lambda value: [] if value is None else value)] = []
    fair_lessons: Flag = True
    behaviors: dict[str, BehaviorConfig] = {}
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    export: ExportConfig = ExportConfig()
    logging: LoggingConfig = LoggingConfig()
    devices: Count | None = None
    kernels: Literal["auto", "native", "fused", "xla"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    unroll: Count | None = None
    deterministic: Flag = False

    _origin: Origin | None = PrivateAttr(default=None)

    def __init__(self, /, **settings: Any) -> None:
        settings = objects.with_names(settings)
        for section in ("losses", "rewards"):
            if isinstance(entries := extensions.by_name(settings.get(section)), dict):
                settings[section] = {
                    name: _completed(section, name, entry) for name, entry in entries.items()
                }
        super().__init__(**settings)
        _refuse_both_minibatch_keys(self.ppo, ("ppo",))
        if self.self_play and self.self_play.behavior and self.self_play.sides:
            raise SettingError(
                "self_play.behavior has both sides, so self_play.sides cannot be set too. Leave one out.",
                ("self_play", "sides"),
            )
        for name in self.behaviors:  # their overrides are untyped dicts, which these calls validate
            _refuse_both_minibatch_keys(self.for_behavior(name)[1], ("behaviors", name, "ppo"))
            self.imitation_for(name)
            self.distill_for(name)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def behavior(self, name: str) -> BehaviorConfig:
        """Returns the entry of `behaviors` for a behavior, or the defaults if it has none."""
        return self.behaviors.get(name, BehaviorConfig())

    def imitation_for(self, name: str) -> ImitationConfig:
        """Returns the `imitation` section with a behavior's overrides applied."""
        return self._overridden("imitation", name)

    def distill_for(self, name: str) -> DistillConfig:
        """Returns the `distill` section with a behavior's overrides applied."""
        return self._overridden("distill", name)

    def grow_for(self, name: str) -> dict[str, str]:
        """Returns a behavior's own `grow`, or else the run's."""
        own = self.behavior(name).grow
        return (self.grow or {}) if own is None else own

    def for_behavior(self, name: str) -> tuple[NetworkConfig, PPOConfig]:
        """Returns the `network` and `ppo` sections with a behavior's overrides applied."""
        return self._overridden("network", name), self._overridden("ppo", name)

    def _overridden(self, section: str, behavior: str) -> Any:
        shared, overrides = getattr(self, section), getattr(self.behavior(behavior), section)
        settings = yielding_minibatches(shared.model_dump(), overrides, section) | overrides
        return validated(type(shared), settings, ("behaviors", behavior, section))


def _refuse_both_minibatch_keys(ppo: PPOConfig, section: tuple[str, ...]) -> None:
    if ppo.minibatches and ppo.minibatch_size:
        name = ".".join(section)
        raise SettingError(
            f"{name}.minibatch_size={ppo.minibatch_size} and {name}.minibatches={ppo.minibatches} are both "
            "set, and each decides the other. Leave one out.",
            (*section, "minibatch_size"),
        )
