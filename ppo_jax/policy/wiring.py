"""Says what each row and column of a built-in network's weights stands for.

Weights move from one network to another by these labels, wherever they lie in the arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, assert_never

from ppo_jax.policy import stages
from ppo_jax.policy.networks import ActorCritic
from ppo_jax.policy.parts import Element, observation_parts, plain_parts
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import VECTOR, Columns
from ppo_jax.policy.recurrent import CELLS

MEMORY, RECURRENCE = "the memory", "the memory's recurrence"


class Seen(NamedTuple):
    """An element of the observation, so many steps ago."""

    element: Element
    age: int = 0


class Unit(NamedTuple):
    """An output of a layer. A cell has a `group` for each gate, and a goal for each set of weights."""

    layer: str
    place: int
    group: int = 0


Label = Seen | Unit | Element  # the last is one of the action


class Layer(NamedTuple):
    """The `kernel` `[..., rows, columns]` and the `bias` at a path of the parameters. It may lack either."""

    path: tuple[str, ...]
    rows: Sequence[Label]
    columns: Sequence[Label]


def units(layer: str, width: int, groups: int = 1) -> list[Label]:
    return [Unit(layer, place, group) for group in range(groups) for place in range(width)]


def dense_name(index: int) -> str:
    return f"layer {index + 1}"


def encoder_name(leaf: str) -> str:
    return f"the encoder of {leaf}"


def action_elements(policy: Policy) -> list[Element]:
    """Returns what the actor's outputs stand for: the logits, and then the means."""
    elements = [x for part in plain_parts(policy.actions.leaves).values() for x in part.elements()]
    return sorted(elements, key=lambda x: x.choice is None)


class Wiring:
    """The layers of one body and its heads.

    Args:
        role: actor or critic. Where they share a body, they differ in their heads alone.
        renamed: Elements of the observation and the action that are to get another's label.

    Attributes:
        layers: By a name that says what the layer is in any network.
    """

    def __init__(self, policy: Policy, role: str, renamed: Mapping[Element, Element] = {}) -> None:
        assert isinstance(policy.network, ActorCritic)
        self._policy, self._renamed, self._parts = policy, renamed, observation_parts(policy.featurize)
        self._new_leaves = {old.leaf: new.leaf for old, new in renamed.items()}
        self.body = body = policy.network.stages.bodies[0 if role == "actor" else -1]
        self.layers: dict[str, Layer] = {}
        self._labels = dict(self._input_labels())
        for stage in body.inputs:
            self._add_encoder(stage)
        top = self._add_dense_layers_and_memory()
        if role == "critic":
            self.layers["the value"] = Layer(("critic_head",), top, units("the value", 1))
            return
        actions = [renamed.get(x, x) for x in action_elements(policy)]
        self.layers["the action"] = Layer(("actor_head",), top, actions)
        if policy.config.state_dependent_std:
            self.layers["the spread"] = Layer(("log_std_head",), top, actions[-policy.actions.size :])

    def _seen(self, leaves: Sequence[str]) -> list[Label]:
        """Labels all frames of some leaves, oldest first. What only the critic sees is not stacked."""
        frames = self._policy.frame_stack if set(leaves) <= set(self._policy.actor_inputs) else 1
        elements = [self._renamed.get(x, x) for leaf in leaves for x in self._parts[leaf].elements()]
        return [Seen(element, age) for age in reversed(range(frames)) for element in elements]

    def _encoder_name(self, leaf: str) -> str:
        return encoder_name(self._new_leaves.get(leaf, leaf))

    def _input_labels(self) -> Iterator[tuple[stages.Input, list[Label]]]:
        flat = [x for x in self._policy.actor_inputs if self._parts[x].kind in ("numbers", "choices")]
        unread: dict[str, list[Label]] = {}
        for stage in self.body.inputs:
            match stage:
                case Columns(leaf):
                    labels = unread.get(leaf) or self._seen(flat if leaf == VECTOR else [leaf])
                    unread[leaf] = labels[stage.width :]
                    yield stage, labels[: stage.width]
                case stages.ImageEncoder() | stages.EntityEncoder():
                    yield stage, units(self._encoder_name(stage.leaf), stage.width)
                case stages.UserEncoder():
                    yield stage, units("network.encoder", stage.width)
                case stages.ActorMemory():
                    yield stage, units("the actor's memory", stage.width)
                case _:
                    assert_never(stage)

    def _side_by_side(self, inputs: Sequence[stages.Input]) -> list[Label]:
        return [label for stage in inputs for label in self._labels[stage]]

    def _add_encoder(self, stage: stages.Input) -> None:
        """Adds the layers at an encoder's two ends. Those between them never change their shapes."""
        if not isinstance(stage, stages.ImageEncoder | stages.EntityEncoder):
            return
        name, path, seen = (
            self._encoder_name(stage.leaf),
            (self.body.name, stage.name),
            self._seen([stage.leaf]),
        )
        if isinstance(stage, stages.ImageEncoder):
            first = stage.layers[0]
            assert isinstance(first, stages.Conv)
            self.layers[f"{name}, first"] = Layer((*path, first.name), seen, units(name, first.channels))
            self.layers[name] = Layer((*path, "dense"), (), self._labels[stage])
            return
        frames = self._policy.frame_stack if stage.leaf in self._policy.actor_inputs else 1
        rows = seen[-(len(seen) // frames) :] + units("the frame", frames - 1)
        self.layers[f"{name}, first"] = Layer((*path, "dense_0"), rows, units(name, stage.size))
        self.layers[f"{name}, queries"] = Layer(
            (self.body.name, stage.context_name),
            self._side_by_side(stages.context_inputs(self.body.inputs)),
            units(name, stage.size + stage.width),
        )

    def _add_dense_layers_and_memory(self) -> list[Label]:
        """Returns what a head reads."""
        body, below = self.body, self._side_by_side(self.body.inputs)
        if body.goal:
            code = units("the goal", stages.GOAL_CODE)
            self.layers["the goal"] = Layer((body.name, "goal"), self._side_by_side(body.goal), code)
        if body.memory_is_first:
            below = self._add_memory(below)
        for i, width in enumerate(body.hidden):
            name, groups = dense_name(i), 1 + stages.GOAL_CODE * bool(body.goal and i == len(body.hidden) - 1)
            self.layers[name] = Layer((body.name, f"dense_{i}"), below, units(name, width, groups))
            below = units(name, width)
        return self._add_memory(below) if body.memory and not body.memory_is_first else below

    def _add_memory(self, below: list[Label]) -> list[Label]:
        assert self.body.memory
        cell, size, module = CELLS[self.body.memory.cell], self.body.memory.size, f"{self.body.name}_memory"
        gates = units(MEMORY, size, cell.gates)
        self.layers[MEMORY] = Layer((module, "input"), below, gates)
        if cell.reads_output:
            self.layers[RECURRENCE] = Layer((module,), units(MEMORY, size), gates)
        return below + units(MEMORY, size)
