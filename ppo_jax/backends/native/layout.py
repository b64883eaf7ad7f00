"""Describes a network's stages to the native kernels, as the `Network` of src/network.h."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, assert_never

import numpy as np

from ppo_jax.backends.native import records
from ppo_jax.backends.native.allocation import Arena, Parameters, round_up
from ppo_jax.backends.native.build import InstructionSet
from ppo_jax.backends.native.image_layout import WaveMemory, image_encoder
from ppo_jax.backends.native.records import Affine, Path, Range, Tensor
from ppo_jax.policy import recurrent, stages
from ppo_jax.policy.networks import ActorCritic
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import VECTOR, Columns

_PER_SAMPLE_LINES = 4  # of src/loss.h


class Layout(NamedTuple):
    """What the kernels know of a policy, and the form in which they take its features.

    Attributes:
        network: The description that each call gets.
        flat_size: The number of parameters, without those of a user's encoder.
        flat_leaves: The separate leaves that follow the vector in the array of features.
        encoded_leaves: The images and the lists of objects, which end each call's arguments.
    """

    network: np.ndarray
    flat_size: int
    packed_size: int
    flat_leaves: tuple[str, ...]
    encoded_leaves: tuple[str, ...]


class _Source(NamedTuple):
    """An input of a layer. See `Term` in src/network.h."""

    tensor: Tensor
    choices: int = 0


def layout_of(policy: Policy, isa: InstructionSet) -> Layout:
    return _Builder(policy, isa).layout()


class _Builder:
    """Walks through the stages once, and places each parameter and each array of a chunk."""

    def __init__(self, policy: Policy, isa: InstructionSet) -> None:
        assert isinstance(policy.network, ActorCritic)
        self._policy, self._stages = policy, policy.network.stages
        self._params, self._chunk, self._wave = Parameters(isa), Arena(), WaveMemory()
        self._encoders: list[records.Encoder] = []
        self._memories: list[records.Memory] = []
        self._multiply_adds = 0  # of the present body
        inputs = self._stages.bodies[-1].inputs  # the critic has all of the actor's
        self._encoded_leaves = tuple(
            x.leaf for x in inputs if isinstance(x, stages.ImageEncoder | stages.EntityEncoder)
        )
        widths = {x.leaf: x.first + x.size for x in inputs if isinstance(x, Columns)}
        self._first_columns = dict(
            zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False)
        )

    def layout(self) -> Layout:
        described, params, branches = self._stages, self._params, list(self._policy.actions.branches)
        head, size = described.head_size, described.continuous_size
        lines = head, head, size, size, sum(branches), len(branches), size, head, sum(branches)
        panels = records.Panels(*map(self._chunk.take, (*lines, _PER_SAMPLE_LINES)))
        # Encoders come first, so that the parameters of all else in a body, or in both, are one range.
        encoders = [self._add_encoders(index, body) for index, body in enumerate(described.bodies)]
        bodies, after_panels = [], self._chunk.end
        for body, its_encoders in zip(described.bodies, encoders, strict=True):
            first_param, self._multiply_adds = params.packed.end, 0
            if not described.critic_needs_actor:
                self._chunk.end = after_panels  # a thread runs one body at a time
            inputs, by_stage = self._inputs(body, its_encoders.first)
            lists = [x for x in body.inputs if isinstance(x, stages.EntityEncoder)]
            attentions = [self._attention(body, stage, by_stage) for stage in lists]
            goal = [self._goal_code(body, by_stage)] if body.goal else []
            layers, memory, outputs = self._layers_and_memory(body, list(by_stage.values()), goal)
            if body is described.bodies[0]:
                actor_head = self._affine(("actor_head",), outputs, head, is_head=True)
                log_std = params.matrix(("log_std",), 1, size)
                log_std_head = []
                if described.state_dependent_std:
                    log_std_head.append(
                        self._affine(("log_std_head",), outputs, size, is_head=True, adds=True)
                    )
            if body is described.bodies[-1]:
                critic_head = self._affine(
                    ("critic_head",), outputs, 1, is_head=True, adds=len(described.bodies) == 1
                )
            own_params = Range(first_param, params.packed.end)
            bodies.append(
                records.Body(
                    inputs,
                    attentions,
                    goal,
                    layers,
                    memory,
                    body.memory_is_first,
                    its_encoders,
                    self._multiply_adds,
                    own_params,
                )
            )
        network = records.Network(
            params.packed.size,
            params.transposed.size,
            params.matrices,
            [self._wave.completed(encoder) for encoder in self._encoders],
            bodies,
            described.critic_needs_actor,
            actor_head,
            critic_head,
            log_std_head,
            log_std,
            branches,
            self._policy.config.squash,
            panels,
            self._chunk.size,
            self._wave.forward.size,
            self._wave.forward.size + self._wave.backward.size,
        )
        array = records.as_array(network, params.flat_starts())
        flat_leaves = tuple(leaf for leaf in self._first_columns if leaf != VECTOR)
        return Layout(array, params.flat_size(), network.packed_size, flat_leaves, self._encoded_leaves)

    def _add_encoders(self, index: int, body: stages.Body) -> Range:
        first = len(self._encoders)
        for stage in body.inputs:
            if isinstance(stage, stages.UserEncoder):
                self._encoders.append(records.Encoder(index, output=Tensor(stage.width)))
            elif isinstance(stage, stages.ImageEncoder):
                path, argument = (body.name, stage.name), self._encoded_leaves.index(stage.leaf)
                self._encoders.append(image_encoder(stage, path, argument, self._params, self._wave))
        return Range(first, len(self._encoders))

    def _inputs(
        self, body: stages.Body, first_encoder: int
    ) -> tuple[list[records.Input], dict[stages.Input, _Source]]:
        """Returns what is copied into a chunk, and where each of the body's inputs then lies."""
        inputs, encoders = [], itertools.count(first_encoder)
        sources: dict[stages.Input, _Source] = {}
        for stage in body.inputs:
            match stage:
                case Columns(leaf, first, size, choices):
                    column = self._first_columns[leaf] + first
                    inputs.append(records.Input(-1, column, self._chunk.tensor(size)))
                    sources[stage] = _Source(inputs[-1].tensor, choices)
                case stages.ImageEncoder() | stages.UserEncoder():
                    inputs.append(records.Input(next(encoders), 0, self._chunk.tensor(stage.width, True)))
                    sources[stage] = _Source(inputs[-1].tensor)
                case stages.EntityEncoder():
                    sources[stage] = _Source(self._chunk.tensor(stage.width, True))
                case stages.ActorMemory():
                    sources[stage] = _Source(self._memories[0].output._replace(grad_at=-1))
                case _:
                    assert_never(stage)
        return inputs, sources

    def _attention(
        self, body: stages.Body, stage: stages.EntityEncoder, sources: Mapping[stages.Input, _Source]
    ) -> records.Attention:
        chunk, params, size, path = self._chunk, self._params, stage.size, (body.name, stage.name)
        assert size % params.lanes == 0  # or a head's part of a row would not start on a vector
        context = [sources[x] for x in stages.context_inputs(body.inputs)]
        rows = round_up(stage.slots, params.lanes)
        self._multiply_adds += stage.slots * size * (stage.features + size + 2 * stage.heads)
        return records.Attention(
            self._encoded_leaves.index(stage.leaf),
            stage.slots,
            stage.heads,
            affine=self._affine((body.name, stage.context_name), context, size + stage.width, adds=True),
            context=chunk.tensor(size + stage.width, True),
            first_kernel=params.matrix((*path, "dense_0", "kernel"), stage.features, size),
            second_kernel=params.matrix((*path, "dense_1", "kernel"), size, size, flows=True),
            second_bias=params.matrix((*path, "dense_1", "bias"), 1, size),
            objects=chunk.tensor(stage.features, rows=rows),
            hidden=chunk.tensor(size, True, rows),
            embedded=chunk.tensor(size, True, rows),
            present=chunk.tensor(1),
            shares=chunk.tensor(rows, True, stage.heads),
            output=sources[stage].tensor,
        )

    def _goal_code(self, body: stages.Body, sources: Mapping[stages.Input, _Source]) -> records.Dense:
        affine = self._affine(
            (body.name, "goal"), [sources[x] for x in body.goal], stages.GOAL_CODE, adds=True
        )
        output = self._chunk.tensor(stages.GOAL_CODE, True)
        return records.Dense(affine, output, records.ACTIVATIONS.index("tanh"))

    def _layers_and_memory(
        self, body: stages.Body, sources: list[_Source], goal: Sequence[records.Dense]
    ) -> tuple[list[records.Dense], list[records.Memory], list[_Source]]:
        """Also returns what the heads read."""
        if body.memory_is_first:
            first = self._memory(body, sources)
            layers, outputs = self._dense_layers(body, [*sources, _Source(first.output)], goal)
            return layers, [first], outputs
        layers, sources = self._dense_layers(body, sources, goal)
        memory = [self._memory(body, sources)] if body.memory else []
        return layers, memory, sources + [_Source(x.output) for x in memory]

    def _dense_layers(
        self, body: stages.Body, sources: list[_Source], goal: Sequence[records.Dense]
    ) -> tuple[list[records.Dense], list[_Source]]:
        """Returns the layers, and what the last of them gives."""
        layers = []
        chunk = self._chunk
        activation, has_norm = self._stages.activation, self._stages.layer_norm
        for i, width in enumerate(body.hidden):
            norm_paths = [(body.name, f"norm_{i}", name) for name in ("bias", "scale") if has_norm]
            code = goal[0].output if goal and i == len(body.hidden) - 1 else Tensor()
            groups = 1 + code.width
            layers.append(
                records.Dense(
                    self._affine((body.name, f"dense_{i}"), sources, width, groups),
                    output=chunk.tensor(width, True),
                    activation=records.ACTIVATIONS.index(activation),
                    slope=chunk.tensor(width) if activation == "swish" else Tensor(),
                    norm=[self._params.matrix(path, 1, width) for path in norm_paths],
                    standardized=chunk.tensor(width) if has_norm else Tensor(),
                    inverse_std=chunk.tensor(1) if has_norm else Tensor(),
                    code=code,
                    parts=chunk.tensor(groups * round_up(width, self._params.lanes))
                    if code.width
                    else Tensor(),
                )
            )
            sources = [_Source(layers[-1].output)]
        return layers, sources

    def _memory(self, body: stages.Body, sources: list[_Source]) -> records.Memory:
        assert body.memory
        name, size, chunk, module = body.memory.cell, body.memory.size, self._chunk, f"{body.name}_memory"
        cell, kernels = recurrent.CELLS[name], []
        if cell.reads_output:
            kernels.append(self._params.matrix((module, "kernel"), size, size, cell.gates, flows=True))
            self._multiply_adds += size * size * cell.gates
        gates = chunk.tensor(cell.gates * round_up(size, self._params.lanes))
        memory = records.Memory(
            records.CELLS.index(name),
            column=len(self._memories) * recurrent.state_size(body.memory),
            affine=self._affine((module, "input"), sources, size, cell.gates, adds=True),
            recurrent=kernels,
            gates=gates,
            from_hidden=chunk.tensor(gates.width) if name == "gru" else gates,
            output=chunk.tensor(size, True),
            states=(chunk.tensor(size, True), chunk.tensor(size, True) if name == "lstm" else Tensor()),
            squashed_cell=chunk.tensor(size) if name == "lstm" else Tensor(),
        )
        self._memories.append(memory)
        return memory

    def _affine(
        self,
        path: Path,
        sources: Sequence[_Source],
        width: int,
        groups: int = 1,
        is_head: bool = False,
        adds: bool = False,
    ) -> Affine:
        """`adds` says that the backward pass has by then set its inputs' gradient from another layer."""
        terms = []
        for tensor, choices in sources:
            if not tensor.width:
                continue
            flows, rows = tensor.grad_at >= 0, tensor.width * (choices or 1)
            weights = self._params.matrix((*path, "kernel"), rows, width, groups, flows, is_head)
            flow = records.STOPS if not flows else records.ADDS if adds else records.SETS
            terms.append(records.Term(tensor, weights, choices, flow))
            self._multiply_adds += tensor.width * groups * width
        return Affine(terms, self._params.matrix((*path, "bias"), 1, width, groups))
