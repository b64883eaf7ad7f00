"""The keys of ML-Agents' config that are converted, with ML-Agents' defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ppo_jax.config.section import Count, Flag, Fraction, Integer, NonNegative, Number, Positive
from ppo_jax.config.values import Key, format_key, format_value

Schedule = Literal["linear", "constant"]


class Block(BaseModel):
    """A mapping of the file. It keeps the keys that it does not know, for the notes."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Drops the keys that are null, as the configuration.yaml of a run has many."""
        return {k: x for k, x in value.items() if x is not None} if isinstance(value, dict) else value

    def left_out(self, key: Key) -> Iterator[str]:
        """Yields a note for each unknown key in it and below it."""
        for name, value in self:
            if name in (self.model_extra or {}):
                yield f"{format_key((*key, name))}={format_value(value)}: left out."
            for index, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
                if isinstance(child, Block):
                    yield from child.left_out((*key, name) if index is None else (*key, name, index))


class Hyperparameters(Block):
    batch_size: Annotated[Count, Field(le=2**24)] = 1024
    buffer_size: Annotated[Count, Field(le=2**30)] = 10240
    learning_rate: NonNegative = 3e-4
    learning_rate_schedule: Schedule = "linear"
    beta: NonNegative = 5e-3
    beta_schedule: Schedule | None = None
    epsilon: Positive = 0.2
    epsilon_schedule: Schedule | None = None
    lambd: Fraction = 0.95
    num_epoch: Count = 3
    shared_critic: Flag = False


class Memory(Block):
    sequence_length: Count = 64
    memory_size: Annotated[Count, Field(ge=2)] = 128


class Layers(Block):
    hidden_units: Count = 128
    num_layers: Annotated[Integer, Field(ge=0, le=64)] = 2


class Network(Layers):
    normalize: Flag = False
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = "simple"
    memory: Memory | None = None
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"


class Extrinsic(Block):
    gamma: Fraction = 0.99
    strength: Number = 1.0


class Intrinsic(Extrinsic):
    learning_rate: NonNegative = 3e-4
    network_settings: Layers = Layers()
    encoding_size: Count | None = None  # the older name of its hidden_units


class Rnd(Intrinsic):
    learning_rate: NonNegative = 1e-4


class Gail(Intrinsic):
    demo_path: str
    use_actions: Flag = False


class RewardSignals(Block):
    extrinsic: Extrinsic | None = None
    curiosity: Intrinsic | None = None
    rnd: Rnd | None = None
    gail: Gail | None = None


class Cloning(Block):
    demo_path: str
    strength: NonNegative = 1.0
    steps: Annotated[Integer, Field(ge=0)] = 0
    batch_size: Count | None = None


class SelfPlay(Block):
    save_steps: Count = 20000
    window: Count = 10
    play_against_latest_model_ratio: Fraction = 0.5
    swap_steps: Count = 2000
    team_change: Count | None = None  # five times `save_steps`
    initial_elo: Number = 1200.0


class Trainer(Block):
    trainer_type: Literal["ppo", "poca", "sac"] = "ppo"
    hyperparameters: Hyperparameters = Hyperparameters()
    network_settings: Network = Network()
    reward_signals: RewardSignals = RewardSignals(extrinsic=Extrinsic())
    behavioral_cloning: Cloning | None = None
    self_play: SelfPlay | None = None
    max_steps: Count = 500_000
    time_horizon: Count = 64
    summary_freq: Count = 50_000
    keep_checkpoints: Count = 5
    checkpoint_interval: Count = 500_000
    even_checkpoints: Flag = False
    threaded: Flag = False  # how ML-Agents overlaps its work, which is not part of what is learned


class Criteria(Block):
    measure: Literal["reward", "progress", "Elo"] = "reward"
    behavior: str
    threshold: Number = 0.0
    min_lesson_length: Annotated[Integer, Field(ge=0)] = 0


class SamplerParameters(Block):
    value: Number = 0.0
    min_value: Number = 0.0
    max_value: Number = 1.0
    mean: Number = 1.0
    st_dev: NonNegative = 1.0
    intervals: Annotated[list[tuple[Number, Number]], Field(min_length=1, max_length=64)] = [(0.0, 1.0)]


class Value(Block):
    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: SamplerParameters

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        is_sampler = isinstance(value, dict)
        return value if is_sampler else {"sampler_type": "constant", "sampler_parameters": {"value": value}}


class Lesson(Block):
    name: str | None = None
    value: Value
    completion_criteria: Criteria | None = None


class Curriculum(Block):
    curriculum: Annotated[list[Lesson], Field(min_length=1)]


class EnvSettings(Block):
    env_path: str | None = None
    env_args: list[str | Integer | Number] = []
    base_port: Annotated[Count, Field(le=65535 - 64)] | None = None
    num_envs: Annotated[Count, Field(le=64)] = 1  # as many as a game may have
    num_areas: Count | None = None
    timeout_wait: Positive | None = None
    seed: Integer = -1


class EngineSettings(Block):
    time_scale: Positive | None = None
    no_graphics: Flag | None = None


class File(Block):
    default_settings: dict[str, Any] | None = None
    behaviors: dict[str, dict[str, Any] | None] = {}
    environment_parameters: dict[str, Any] = {}
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
