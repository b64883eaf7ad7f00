"""Mirrors the structs of src/network.h, which says what their fields mean, and writes them as one array."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

Path = tuple[str, ...]  # of a parameter in the flax module

ACTIVATIONS = ("tanh", "relu", "elu", "swish")
CELLS = ("gru", "lstm", "mingru")
STOPS, SETS, ADDS = range(3)  # `Flow`
CONV, MAX_POOL, RELU = range(3)  # `ImageOp`


class FlatPlace(NamedTuple):
    """An element of a parameter. It is written as its index among the flat parameters."""

    path: Path
    offset: int


class Range(NamedTuple):
    first: int
    end: int


class Matrix(NamedTuple):
    rows: int
    groups: int
    width: int
    is_head: bool
    flat_at: FlatPlace
    at: int
    transposed_at: int


class Tensor(NamedTuple):
    width: int = 0
    stride: int = 0
    at: int = -1
    grad_at: int = -1


class Term(NamedTuple):
    input: Tensor
    weights: Matrix
    choices: int
    flow: int


class Affine(NamedTuple):
    terms: list[Term]
    bias: Matrix


class Dense(NamedTuple):
    affine: Affine
    output: Tensor
    activation: int
    slope: Tensor = Tensor()
    norm: list[Matrix] = []
    standardized: Tensor = Tensor()
    inverse_std: Tensor = Tensor()
    code: Tensor = Tensor()
    parts: Tensor = Tensor()


class Attention(NamedTuple):
    argument: int
    slots: int
    heads: int
    affine: Affine
    context: Tensor
    first_kernel: Matrix
    second_kernel: Matrix
    second_bias: Matrix
    objects: Tensor
    hidden: Tensor
    embedded: Tensor
    present: Tensor
    shares: Tensor
    output: Tensor


class Memory(NamedTuple):
    cell: int
    column: int
    affine: Affine
    recurrent: list[Matrix]
    gates: Tensor
    from_hidden: Tensor
    output: Tensor
    states: tuple[Tensor, Tensor]
    squashed_cell: Tensor


class Input(NamedTuple):
    encoder: int
    column: int
    tensor: Tensor


class Map(NamedTuple):
    height: int
    width: int
    channels: int
    border: int = 0
    stride: int = 0
    at: int = -1
    local_at: int = -1


class ImageLayer(NamedTuple):
    op: int
    skip: int = -1
    window: int = 1
    stride: int = 1
    top: int = 0
    left: int = 0
    relu: bool = False
    params: list[Matrix] = []


class Encoder(NamedTuple):
    argument: int
    layers: list[ImageLayer] = []
    maps: list[Map] = []
    dense: list[Matrix] = []
    flat: Tensor = Tensor()
    output: Tensor = Tensor()
    group: int = 1
    local_floats: int = 0
    multiply_adds: int = 0
    conv_params: Range = Range(0, 0)


class Body(NamedTuple):
    inputs: list[Input]
    attentions: list[Attention]
    goal: list[Dense]
    layers: list[Dense]
    memory: list[Memory]
    memory_is_first: bool
    encoders: Range
    multiply_adds: int
    params: Range


class Panels(NamedTuple):
    head: int
    head_grad: int
    shift: int
    shift_grad: int
    mask: int
    discrete: int
    continuous: int
    noise: int
    log_probs: int
    per_sample: int


class Network(NamedTuple):
    packed_size: int
    transposed_size: int
    matrices: list[Matrix]
    encoders: list[Encoder]
    bodies: list[Body]
    is_joint: bool
    actor_head: Affine
    critic_head: Affine
    log_std_head: list[Affine]
    log_std: Matrix
    branches: list[int]
    squash: bool
    panels: Panels
    chunk_floats: int
    forward_floats: int
    backward_floats: int


def as_array(network: Network, starts: Mapping[Path, int]) -> np.ndarray:
    """Returns the description as the kernels read it. `starts` are those of the flat parameters.

    A tuple is written in place. A list is written at the end, and leaves its offset and its length in place.
    """
    words: list[int] = []
    lists: list[tuple[int, list[object]]] = []

    def write(value: object) -> None:
        if isinstance(value, FlatPlace):
            words.append(starts[value.path] + value.offset)
        elif isinstance(value, tuple):
            for field in value:
                write(field)
        elif isinstance(value, list):
            lists.append((len(words), value))
            words.extend((0, len(value)))
        else:
            assert isinstance(value, int | np.integer)
            words.append(int(value))

    write(network)
    for place, items in lists:  # it grows meanwhile
        words[place] = len(words) - place
        write(tuple(items))
    return np.array(words, np.int64)
