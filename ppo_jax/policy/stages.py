"""Describes a built-in network as stages: encoders, dense layers, memory and heads.

`networks.py` builds the flax module from this description, and the kernels read what to run from it. The
stages' names are those of their parameters, and so are part of the checkpoint format.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ppo_jax.config.schema import MemoryConfig, NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy.preprocessing import NATURE_MIN_SIDE, VECTOR, Columns, Features

RELU_GAIN = math.sqrt(2)  # of an orthogonal initialization that keeps the scale through a ReLU
GOAL_CODE = 4  # the numbers that a hypernetwork makes of a goal

_NATURE_MAX_SIDE = 256  # its dense layer grows with the area, to 26 million weights here
_SMALL_SIDE = 12  # the small network halves an image until no side is longer


@dataclass(frozen=True)
class Conv:
    """A convolution with a square window, and then a ReLU if `relu`."""

    name: str
    channels: int
    window: int = 3
    stride: int = 1
    padding: Literal["SAME", "VALID"] = "SAME"
    relu: bool = True
    gain: float = RELU_GAIN


@dataclass(frozen=True)
class MaxPool:
    window: int = 3
    stride: int = 2
    padding: Literal["SAME"] = "SAME"


@dataclass(frozen=True)
class Relu:
    pass


@dataclass(frozen=True)
class Residual:
    """Adds `second(first(relu(x)))` to its input `x`."""

    first: Conv
    second: Conv


ImageLayer = Conv | MaxPool | Relu | Residual


@dataclass(frozen=True)
class ImageEncoder:
    """Layers over one image of the observation, and then a dense layer of `width` units with a ReLU."""

    name: str
    leaf: str
    shape: tuple[int, ...]  # height, width, channels
    layers: tuple[ImageLayer, ...]
    width: int


@dataclass(frozen=True)
class EntityEncoder:
    """Attention over one list of objects. Its queries come from the body's `context_inputs`."""

    name: str
    leaf: str
    slots: int
    features: int  # of an object, without the column that marks it as present
    size: int = 32  # of an object's embedding
    heads: int = 4

    @property
    def width(self) -> int:
        return self.heads * self.size

    @property
    def context_name(self) -> str:
        """The name of the layer that gives the queries."""
        return f"{self.name}_context"


@dataclass(frozen=True)
class UserEncoder:
    """`network.encoder`, which reads all of the observation but the `hidden_leaves`."""

    width: int
    hidden_leaves: tuple[str, ...] = ()


@dataclass(frozen=True)
class ActorMemory:
    """The output of the actor's memory, as an input of the critic. No gradient flows back through it."""

    width: int


@dataclass(frozen=True)
class OwnMemory:
    """The output of a body's own memory, as an input of the layer above that."""

    width: int


Input = Columns | ImageEncoder | EntityEncoder | UserEncoder | ActorMemory
Source = Input | OwnMemory  # of a first dense layer


def context_inputs(inputs: Sequence[Input]) -> tuple[Input, ...]:
    """Returns those of a body's inputs that its attention depends on: all but the lists of objects."""
    return tuple(x for x in inputs if not isinstance(x, EntityEncoder))


@dataclass(frozen=True)
class Body:
    """The stages below a head: inputs side by side, dense layers, and perhaps a memory.

    The memory reads the last dense layer, or the inputs if it comes first. The stage above it reads what it
    reads, and after that its output.

    Attributes:
        goal: Those of the `inputs` that a hypernetwork reads. It makes a code `c` of them, and the last dense
            layer's kernel and bias are then `W[0] + sum(c[k] * W[1 + k])`. The `W` lie side by side in that
            layer's parameters.
    """

    name: str
    inputs: tuple[Input, ...]
    hidden: tuple[int, ...]
    memory: MemoryConfig | None
    goal: tuple[Input, ...] = ()

    @property
    def memory_is_first(self) -> bool:
        """Whether the memory lies below the dense layers."""
        return bool(self.memory and self.memory.position == "first" and self.hidden)

    @property
    def sources(self) -> tuple[Source, ...]:
        """What the first dense layer reads."""
        if self.memory and self.memory_is_first:
            return (*self.inputs, OwnMemory(self.memory.size))
        return self.inputs


@dataclass(frozen=True)
class Stages:
    """A whole network.

    Attributes:
        bodies: The actor's and then the critic's, or the one that they share.
        head_size: The actor's outputs: the logits, and then the means of `continuous_size` actions.
    """

    bodies: tuple[Body, ...]
    activation: str
    layer_norm: bool
    head_size: int
    continuous_size: int
    state_dependent_std: bool

    @property
    def critic_needs_actor(self) -> bool:
        """Whether the value depends on the actor's body."""
        return len(self.bodies) == 1 or any(isinstance(x, ActorMemory) for x in self.bodies[-1].inputs)


def critic_hidden(config: NetworkConfig) -> list[int]:
    """Returns the widths of the critic's dense layers."""
    return config.hidden if config.critic_hidden is None else config.critic_hidden


def network_stages(
    config: NetworkConfig,
    actor_inputs: Sequence[Input],
    critic_inputs: Sequence[Input],
    head_size: int,
    continuous_size: int,
    goal_leaves: Collection[str] = (),
) -> Stages:
    """Returns the network that the settings describe."""

    def body(name: str, inputs: Sequence[Input], hidden: list[int], memory: MemoryConfig | None) -> Body:
        goal = tuple(x for x in inputs if _is_goal(x, goal_leaves))
        if goal and not hidden:
            setting = "critic_hidden" if name == "critic" and config.critic_hidden == [] else "hidden"
            raise UsageError(
                f"network.goal has {', '.join(goal_leaves)} choose the weights of the last dense layer, but "
                f"network.{setting} is empty. Give it a layer, or set network.goal=[]."
            )
        return Body(name, tuple(inputs), tuple(hidden), memory, goal)

    memory = config.memory
    bodies = [body("shared" if config.shared else "actor", actor_inputs, config.hidden, memory)]
    if not config.shared:
        inputs = list(critic_inputs)
        if memory and config.critic_only:
            # A memory of the critic's own would carry what only it sees into the exported model.
            after_vector = sum(isinstance(x, Columns) and x.leaf == VECTOR for x in inputs)
            inputs.insert(after_vector, ActorMemory(memory.size))
            memory = None
        bodies.append(body("critic", inputs, critic_hidden(config), memory))
    options = config.activation, config.layer_norm, head_size, continuous_size, config.state_dependent_std
    return Stages(tuple(bodies), *options)


def _is_goal(stage: Input, goal_leaves: Collection[str]) -> bool:
    if isinstance(stage, Columns):
        return stage.is_goal
    return isinstance(stage, ImageEncoder | EntityEncoder) and stage.leaf in goal_leaves


def built_in_inputs(
    features: Features,
    columns: Mapping[str, Sequence[Columns]],
    cnn: str,
    entities: Collection[str] = (),
    cnn_width: int | None = None,
) -> list[Input]:
    """Returns the vector's columns, and then the columns or the encoder of each separate leaf.

    Args:
        features: Only their shapes are read.
        columns: As `Featurizer.columns` gives them.
        cnn, cnn_width: Those settings of `network`.
        entities: The leaves that are lists of objects.
    """
    inputs = list[Input](columns[VECTOR])
    for i, (leaf, x) in enumerate(sorted(features.separate.items())):
        if leaf in columns:
            inputs += columns[leaf]
        elif leaf in entities:
            inputs.append(EntityEncoder(f"entities_{i}", leaf, x.shape[1], x.shape[2] - 1))
        else:
            layers, width = _image_layers(cnn, x.shape[1:3])
            inputs.append(ImageEncoder(f"cnn_{i}", leaf, x.shape[1:], layers, cnn_width or width))
    return inputs


def _image_layers(cnn: str, sides: Sequence[int]) -> tuple[tuple[ImageLayer, ...], int]:
    """Returns an image encoder's layers, and the usual width of its dense layer."""
    short, long = sorted(sides)
    if cnn == "nature" or (cnn == "auto" and short >= NATURE_MIN_SIDE and long <= _NATURE_MAX_SIDE):
        sizes = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # Mnih et al. 2015: channels, window and stride
        return tuple(Conv(f"conv_{i}", *size, padding="VALID") for i, size in enumerate(sizes)), 512
    if cnn == "resnet":
        return _resnet_layers(), 256
    strides = [2] * max(0, math.ceil(math.log2(long / _SMALL_SIDE))) + [1]
    return tuple(Conv(f"conv_{i}", 32 if i else 16, stride=x) for i, x in enumerate(strides)), 128


def _resnet_layers() -> tuple[ImageLayer, ...]:
    """IMPALA's (Espeholt et al. 2018). Each block starts small, so that their sum keeps its scale."""
    layers = list[ImageLayer]()
    for i, channels in enumerate((16, 32, 32)):
        layers += [Conv(f"conv_{i}", channels, relu=False, gain=1.0), MaxPool()]
        for block in (f"block_{i}_0", f"block_{i}_1"):
            first = Conv(f"{block}_conv_0", channels)
            layers.append(Residual(first, Conv(f"{block}_conv_1", channels, relu=False, gain=0.25)))
    return (*layers, Relu())
