"""Turns raw observations into the features that the networks read.

It normalizes floats, counts discrete values from 0, and decides which leaves are images, lists of objects
and goals.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy import entities, normalizer
from ppo_jax.policy.normalizer import Moments
from ppo_jax.utils.collectives import SINGLE_DEVICE, Collectives

VECTOR = ""  # names `Features.vector` beside the separate leaves
MAX_ONE_HOT = 65_536  # choices in one discrete leaf; each has a row of weights
NATURE_MIN_SIDE = 36  # the Nature CNN's three unpadded convolutions reduce this to one pixel

_MIN_SIDE = 5  # on a smaller grid a 3 x 3 window sees most of it, and a dense layer does as well
_GRID_SIDE = 16  # up to here, bytes are more often the codes of a grid world's cells than colours


class Features(NamedTuple):
    """Preprocessed observations. Floats are normalized.

    A discrete value is one column, which counts from 0: see `Columns`. For a user's flax code it is one-hot.
    """

    vector: jax.Array  # [batch, width]: the leaves that are not in `separate`, concatenated
    # The other leaves, by name. An image is `[batch, height, width, channels]`, and may be uint8.
    # A list of objects is as entities.py says. Any other that only the critic sees is `[batch, width]`.
    # For a user's flax code, all leaves keep their axes.
    separate: dict[str, jax.Array] = {}

    def without(self, names: Collection[str]) -> "Features":
        """Returns the features less these leaves of `separate`."""
        return self._replace(separate={name: x for name, x in self.separate.items() if name not in names})


class Columns(NamedTuple):
    """Adjacent columns of `Features` that are all numbers, or all choices among equally many."""

    leaf: str  # `VECTOR`, or the name of a separate leaf
    first: int
    size: int
    choices: int = 0  # for each column; 0 for numbers
    is_goal: bool = False

    @property
    def width(self) -> int:
        """The inputs that they give a dense layer."""
        return self.size * (self.choices or 1)

    def values(self, features: Features) -> jax.Array:
        """Returns them as they are stored, `[..., size]`."""
        x = features.vector if self.leaf == VECTOR else features.separate[self.leaf]
        return x[..., self.first : self.first + self.size] if self.size < x.shape[-1] else x

    def read(self, features: Features) -> jax.Array:
        """Returns them as `[..., width]`, with each choice one-hot."""
        return _one_hot(self.values(features), self.choices) if self.choices else self.values(features)


def read_columns(features: Features, columns: Iterable[Columns]) -> jax.Array:
    """Returns the columns side by side, with each choice one-hot."""
    return jnp.concatenate([run.read(features) for run in columns] or [features.vector], -1)


class Featurizer:
    """Turns observations into `Features`.

    It has no parameters to learn, so a rollout is featurized once for all its epochs.

    Attributes:
        leaves: All leaves of the observation space, by name.
        images: Those that are read as images.
        uint8_images: The names of the images that reach the networks as bytes.
        critic_only: The names of those that the actor does not read.
        entities: The names of those that are lists of objects.
        goal: The names of those that the hypernetwork reads too.
        limit: Normalized values are clipped to this many standard deviations.
    """

    def __init__(self, space: Space, config: NetworkConfig, normalize: bool) -> None:
        self.leaves = spaces.leaves(space, "obs")
        _check_sizes(self.leaves)
        self.entities = _find_entities(self.leaves, config)
        self.goal = _find_for_built_in(self.leaves, config, "goal")
        others = {name: leaf for name, leaf in self.leaves.items() if name not in self.entities}
        self.images = find_images(others, config)
        self.critic_only = _find_critic_only(self.leaves, config)
        self.normalize, self.limit = normalize, config.obs_clip or math.inf
        self._keeps_axes = config.encoder is not None or config.module is not None
        self._moment_shapes = _find_moment_shapes(self.leaves, self.images, config, normalize)
        for name in self._moment_shapes.keys() & self.entities:  # all slots share them
            self._moment_shapes[name] = (1, self._moment_shapes[name][1])
        self.uint8_images = {
            name for name in self.images if is_bytes(self.leaves[name]) and name not in self._moment_shapes
        }

    def empty_moments(self) -> dict[str, Moments]:
        """Returns empty statistics for each leaf that is normalized."""
        return {name: normalizer.empty_moments(shape) for name, shape in self._moment_shapes.items()}

    def update_moments(
        self,
        moments: Mapping[str, Moments],
        obs: Mapping[str, jax.Array],
        counted: jax.Array | None = None,
        collectives: Collectives = SINGLE_DEVICE,
    ) -> dict[str, Moments]:
        """Returns the moments with raw observations `[n, ...]` merged in, for the leaves that are given."""
        updated = dict(moments)
        for name in (name for name in moments if name in obs):
            update = entities.update_moments if name in self.entities else normalizer.update
            updated[name] = update(moments[name], obs[name].astype(jnp.float32), counted, collectives)
        return updated

    def blank_obs(self, batch: int, given: Mapping[str, jax.Array] = {}) -> dict[str, jax.Array]:
        """Returns a batch of observations, with zeros for each leaf that is not `given`."""
        return {
            name: given[name]
            if name in given
            else jnp.zeros((batch, *(leaf.shape or ())), spaces.dtype_of(leaf))
            for name, leaf in self.leaves.items()
        }

    def columns(self, frames: int = 1) -> dict[str, list[Columns]]:
        """Returns the columns of the vector, which holds so many `frames`, and of each flat separate leaf."""
        flat = {
            name: (leaf, name in self.goal)
            for name, leaf in self.leaves.items()
            if name not in (*self.images, *self.entities)
        }
        latest = [flat[name] for name in flat if name not in self.critic_only]
        groups = {VECTOR: [(leaf, False) for leaf, _ in latest] * (frames - 1) + latest}
        groups |= {name: [flat[name]] for name in flat if name in self.critic_only}
        return {key: _runs(key, leaves) for key, leaves in groups.items()}

    def __call__(self, moments: Mapping[str, Moments], obs: Mapping[str, jax.Array]) -> Features:
        """Returns the features of raw observations, which are given by leaf as `[batch, ...]`."""
        vector_parts, separate = [], {}
        for name, leaf in self.leaves.items():
            x = obs[name] if name in self.uint8_images else _as_floats(leaf, obs[name])
            if name in moments:
                x = normalizer.standardize(moments[name], x, self.limit)
            batch = x.shape[0]
            if name in self.images:
                separate[name] = self.images[name].channels_last(x)
            elif name in self.entities:
                separate[name] = entities.marked(x, obs[name])
            elif self._keeps_axes:
                if not isinstance(leaf, Box | MultiBinary):
                    x = read_columns(Features(x), _runs(VECTOR, [(leaf, False)]))
                separate[name] = x
            elif name in self.critic_only:
                separate[name] = flattened(x)
            else:
                vector_parts.append(flattened(x))
        return Features(jnp.concatenate(vector_parts, 1) if vector_parts else jnp.zeros((batch, 0)), separate)


def flattened(x: jax.Array) -> jax.Array:
    """Reshapes `[batch, ...]` to `[batch, width]`."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def scale_bytes(x: jax.Array) -> jax.Array:
    """Returns uint8 as floats from 0 to 1, and any other array as it is."""
    return x.astype(jnp.float32) * (1 / 255) if x.dtype == jnp.uint8 else x


def _as_floats(leaf: spaces.Leaf, x: jax.Array) -> jax.Array:
    """Returns a leaf as float32, counted from 0 if it is discrete."""
    if isinstance(leaf, Box | MultiBinary):
        return x.astype(jnp.float32)
    return (flattened(x) - spaces.choices(leaf)[1].astype(np.int32)).astype(jnp.float32)


def _one_hot(x: jax.Array, choices: int) -> jax.Array:
    """Returns `[..., size]` as `[..., size * choices]`. A value outside the choices gives zeros."""
    is_chosen = x[..., None] == np.arange(choices, dtype=np.float32)
    return is_chosen.reshape(*x.shape[:-1], x.shape[-1] * choices).astype(jnp.float32)


def _runs(name: str, leaves: Iterable[tuple[spaces.Leaf, bool]]) -> list[Columns]:
    """Returns the columns of adjacent leaves in as few runs as possible, given whether each is a goal."""
    pieces = list[Columns]()
    for leaf, is_goal in leaves:
        if not isinstance(leaf, Box | MultiBinary):
            pieces += [Columns(name, 0, 1, count, is_goal) for count in spaces.choices(leaf)[0].tolist()]
        elif size := math.prod(leaf.shape):
            pieces.append(Columns(name, 0, size, 0, is_goal))
    runs, first = [], 0
    for kind, run in itertools.groupby(pieces, lambda piece: (piece.choices, piece.is_goal)):
        runs.append(Columns(name, first, sum(piece.size for piece in run), *kind))
        first += runs[-1].size
    return runs


def _check_sizes(leaves: Mapping[str, spaces.Leaf]) -> None:
    if not any(math.prod(leaf.shape or ()) for leaf in leaves.values()):
        raise UsageError("The observation space is empty. For an env with nothing to see, use Discrete(1).")
    for name, leaf in leaves.items():
        if not isinstance(leaf, Box | MultiBinary) and (width := spaces.choices(leaf)[0].sum()) > MAX_ONE_HOT:
            raise UsageError(
                f"{name} has {width:,} choices, and the limit for a discrete observation is {MAX_ONE_HOT:,}. "
                "Split it into the smaller choices of a MultiDiscrete, or use a Box."
            )


def _leaves_under(key: str, leaves: Collection[str], setting: str) -> list[str]:
    """Returns the names of the leaves at or under a key of a setting. A plain space has the one key `obs`."""
    keys = {name: name.removeprefix("obs.") for name in leaves}
    if matches := [name for name in leaves if f"{keys[name]}.".startswith(f"{key}.")]:
        return matches
    raise UsageError(f"{setting}: the observation has no {key!r}. {suggest(key, list(keys.values()))}")


def _find_for_built_in(
    leaves: Mapping[str, spaces.Leaf], config: NetworkConfig, setting: str
) -> tuple[str, ...]:
    """Returns the names of the leaves at or under the keys in `network.entities` or `network.goal`."""
    keys, label = getattr(config, setting) or (), f"network.{setting}"
    named = {name for key in keys for name in _leaves_under(key, leaves, label)}
    found = tuple(name for name in leaves if name in named)
    for name in found:
        if config.encoder or config.module:
            raise UsageError(
                f"{label} names {name}, but network.{'module' if config.module else 'encoder'} reads the "
                f"whole observation. Set {label}=[] and handle that leaf in your code, or use the built-in "
                "networks."
            )
        if not math.prod(leaves[name].shape or ()):
            raise UsageError(
                f"{label} names {name}, whose shape {leaves[name].shape} is empty. Leave it out."
            )
    return found


def _find_entities(leaves: Mapping[str, spaces.Leaf], config: NetworkConfig) -> tuple[str, ...]:
    names = _find_for_built_in(leaves, config, "entities")
    for name in names:
        leaf = leaves[name]
        if not isinstance(leaf, Box | MultiBinary) or len(leaf.shape) != 2:
            raise UsageError(
                f"network.entities names {name}, which is a {type(leaf).__name__} of shape {leaf.shape}. A "
                "list of objects is a Box of shape [slots, features], with a row of zeros for an empty slot. "
                "Have the env give it so, or leave the key out."
            )
    return names


def _find_critic_only(leaves: Collection[str], config: NetworkConfig) -> tuple[str, ...]:
    """Returns the names of the leaves at or under the keys in `network.critic_only`."""
    hidden = set()
    for key in config.critic_only:
        if "obs" in leaves:
            raise UsageError(
                "network.critic_only names parts of a Dict or Tuple observation, but this env's is a single "
                "array. Have the env return a Dict, or leave the setting out."
            )
        hidden |= set(_leaves_under(key, leaves, "network.critic_only"))
    if len(hidden) == len(leaves):
        raise UsageError("network.critic_only names the whole observation. Leave the actor something to see.")
    if hidden and config.shared:
        raise UsageError("network.critic_only needs a critic of its own. Set network.shared=false.")
    return tuple(name for name in leaves if name in hidden)


@dataclass(frozen=True)
class Image:
    """The layout of an observation leaf that is read as an image.

    Stacked frames count as more channels.

    Attributes:
        shape: The shape of the leaf.
        height_axis: The axis of its height. The next axis is its width.
    """

    shape: tuple[int, ...]
    height_axis: int

    @property
    def sides(self) -> tuple[int, ...]:
        """Returns the height and the width."""
        return self.shape[self.height_axis : self.height_axis + 2]

    @property
    def per_channel(self) -> tuple[int, ...]:
        """Returns the shape of a statistic that all pixels of a channel share."""
        return (*self.shape[: self.height_axis], 1, 1, *self.shape[self.height_axis + 2 :])

    def channels_last(self, x: jax.Array) -> jax.Array:
        """Rearranges `[batch, *shape]` to `[batch, height, width, channels]`."""
        x = jnp.moveaxis(x, (self.height_axis + 1, self.height_axis + 2), (1, 2))
        return x.reshape(x.shape[0], *self.sides, math.prod(self.per_channel))


def find_images(leaves: dict[str, spaces.Leaf], config: NetworkConfig) -> dict[str, Image]:
    """Returns the leaves that `network.cnn` reads as images, with their layouts."""
    if config.cnn == "none":
        return {}
    images = {name: image for name, leaf in leaves.items() if (image := _as_image(leaf, config))}
    if config.cnn != "auto" and not images:
        shapes = ", ".join(f"{name} has shape {leaf.shape}" for name, leaf in list(leaves.items())[:8])
        raise UsageError(
            f"network.cnn={config.cnn} needs an image, which is a Box of 2 to 4 axes, but {shapes}. "
            "Leave network.cnn out."
        )
    for name, image in images.items():
        if config.cnn == "nature" and min(image.sides) < NATURE_MIN_SIDE:
            raise UsageError(
                f"network.cnn=nature needs {NATURE_MIN_SIDE} pixels a side, but {name} is "
                f"{image.sides[0]} x {image.sides[1]}. Use network.cnn=small, or check network.channels."
            )
    return images


def _find_moment_shapes(
    leaves: Mapping[str, spaces.Leaf], images: Mapping[str, Image], config: NetworkConfig, normalize: bool
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of the statistics of each leaf that is normalized, with 1 for a shared axis."""
    chosen: dict[str, tuple[str, bool | list[int]]] = {}
    for key, choice in sorted(config.obs_normalization.items()):  # so a leaf's own key follows its parent's
        names = _leaves_under(key, leaves, "network.obs_normalization")
        if choice is None:
            continue
        if choice is not False and not any(isinstance(leaves[name], Box) for name in names):
            raise UsageError(
                f"network.obs_normalization.{key}: only a Box can be normalized, and {names[0]} is "
                f"{leaves[names[0]]}. Leave the key out."
            )
        chosen |= dict.fromkeys(names, (key, choice))

    shapes = {}
    for name, leaf in leaves.items():
        image = images.get(name)
        # Such an image reaches the networks as uint8, and is divided by 255 a minibatch at a time.
        is_picture = image is not None and is_bytes(leaf) and min(image.sides) > _GRID_SIDE
        key, choice = chosen.get(name, ("", normalize and not is_picture))
        if choice is False or not isinstance(leaf, Box):
            continue
        shape = list(image.per_channel if image else leaf.shape)
        for axis in [] if choice is True else choice:
            if not -len(shape) <= axis < len(shape):
                raise UsageError(
                    f"network.obs_normalization.{key}: {name} has shape {leaf.shape}, so it has no axis "
                    f"{axis}. Count its axes from 0, without the batch axis."
                )
            shape[axis] = 1
        shapes[name] = tuple(shape)
    return shapes


def is_bytes(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and bool((leaf.high == 255).all())


def _as_image(leaf: spaces.Leaf, config: NetworkConfig) -> Image | None:
    """Returns a leaf's layout if it looks like an image, or could be one and `network.cnn` asks for a CNN."""
    if not isinstance(leaf, Box | MultiBinary) or not 2 <= len(leaf.shape) <= 4:
        return None
    shape = tuple(map(int, leaf.shape))
    if len(shape) == 2:
        image = Image(shape, 0)
        # Most matrices are a history of vectors or a list of objects, where neighbours mean nothing.
        looks_like_image = is_bytes(leaf) and min(shape) > _GRID_SIDE
    else:
        channels_first = (
            _channels_first(*shape[-3:]) if config.channels == "auto" else config.channels == "first"
        )
        image = Image(shape, len(shape) - (2 if channels_first else 3))
        looks_like_image = min(image.sides) >= _MIN_SIDE
    return image if looks_like_image or config.cnn != "auto" else None


def _channels_first(first: int, middle: int, last: int) -> bool:
    """Returns whether the channels come first, given the sizes of an image's last three axes.

    Two equal adjacent sizes are the sides of a square. Otherwise the channels are at the shorter end.
    """
    return first != middle and (middle == last or first < last)
