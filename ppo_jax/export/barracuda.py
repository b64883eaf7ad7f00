"""Rewrites a graph for Barracuda, which runs models in ML-Agents 2.

Barracuda reads any opset as if it were about 9, computes everything in floats, and folds whatever depends
only on shapes into a constant for a batch of 1. These rules cover the graphs of the built-in networks. The
result is still valid ONNX, so it is verified as usual.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from ppo_jax.errors import UsageError
from ppo_jax.export.lowering.graph import Graph, Node, Shape, Value, element_type, is_static
from ppo_jax.policy.policy import Policy

_WITHOUT_MODEL = "or set export.profile=default to train without a model for the game"


def check_policy(policy: Policy, package: str) -> None:
    """Refuses a policy that this version of com.unity.ml-agents would not run, or would run differently."""
    if not package.startswith("2."):
        raise UsageError(
            f"com.unity.ml-agents {package} cannot run the models of ppo_jax. Upgrade it to 2.0 or later, "
            f"{_WITHOUT_MODEL}."
        )
    has_axes = any(len(policy.featurize.leaves[name].shape or ()) > 1 for name in policy.actor_inputs)
    lacks = {
        ("network.encoder or network.module", "Use a built-in network"): policy.config.encoder
        or policy.config.module,
        ("env.frame_stack with a sensor of several axes", "Stack the sensor in Unity"): policy.stack
        and has_axes,
    }
    for name in (name for name in policy.featurize.entities if name in policy.actor_inputs):
        lacks[f"attention over {name}", "Set network.entities=[]"] = True
    for setting, way_out in (key for key, is_used in lacks.items() if is_used):
        raise UsageError(
            f"com.unity.ml-agents {package} runs models with Barracuda, which cannot be trusted with "
            f"{setting}. {way_out}, upgrade the package to 3.0 or later, {_WITHOUT_MODEL}."
        )


def rewrite(g: Graph) -> None:
    """Replaces the nodes that Barracuda misreads."""
    nodes, g.nodes = g.nodes, []
    rewriter = _Rewriter(g)
    for node in nodes:
        rewriter.add(node)


class _Rewriter:
    """Adds nodes as they are, since `Graph`'s own methods would simplify them back."""

    def __init__(self, g: Graph) -> None:
        self._g = g
        rows = g.batched.shape[0]
        flat = self._reshaped(g.batched, (rows, math.prod(g.batched.shape[1:])))
        first = self._op("Slice", [flat, g.ints([0]), g.ints([1]), g.ints([1])], (rows, 1))
        self._zeros = self._cast(self._op("Less", [first, first], (rows, 1), bool), np.float32)

    def add(self, node: Node) -> None:
        g, x, out = self._g, node.inputs[0], node.outputs[0]
        if node.op == "Expand":
            g.append("Cast", [self._broadcast(x, out.shape)], [out], {"to": element_type(out.dtype)})
        elif node.op == "ReduceSum":  # whose axes are an input
            axes = np.asarray(node.inputs[1].array).ravel().tolist()
            mean = self._op("ReduceMean", [x], out.shape, axes=axes, **node.attributes)
            g.append("Mul", [mean, g.constant(math.prod(x.shape[i] for i in axes), x.dtype)], [out], {})
        elif node.op == "GreaterOrEqual":
            g.append("LessOrEqual", node.inputs[::-1], [out], {})
        elif node.op == "Where" and x.shape != out.shape:  # it takes its shape from the condition
            g.append("Where", [self._cast(self._broadcast(x, out.shape), bool), *node.inputs[1:]], [out], {})
        elif node.op == "Transpose" and x.ndim > 3 and not is_static(*x.shape):
            result = self._transposed(x, node.attributes["perm"])
            g.append("Reshape", [result, self._target(out.shape)], [out], {})
        elif node.op == "Reshape" and (earlier := x.made_by("Reshape")):
            g.append("Reshape", [earlier.inputs[0], node.inputs[1]], [out], {})
        elif node.op in ("Add", "Relu") and x.shape[1:-1] == (1, 1) and (earlier := x.made_by("Reshape")):
            # An image of one pixel, whose transpose to NHWC has become a reshape, which is taken for one too.
            flat = self._reshaped(earlier.inputs[0], (x.shape[0], x.shape[-1]))
            result = self._op(node.op, [flat, *node.inputs[1:]], flat.shape)
            g.append("Reshape", [result, self._target(out.shape)], [out], {})
        else:
            g.nodes.append(node)

    def _transposed(self, x: Value, permutation: Sequence[int]) -> Value:
        """Transposes with the axes merged that stay side by side.

        A transpose between NCHW and NHWC makes Barracuda take the model for TensorFlow's, and move its axes.
        """
        firsts = sorted(a for i, a in enumerate(permutation) if i < 2 or a != permutation[i - 1] + 1)
        sizes = tuple(math.prod(x.shape[a:b]) for a, b in itertools.pairwise([*firsts, x.ndim]))
        order = [firsts.index(axis) for axis in permutation if axis in firsts]
        return self._op("Transpose", [self._reshaped(x, sizes)], tuple(sizes[i] for i in order), perm=order)

    def _broadcast(self, x: Value, shape: Shape) -> Value:
        """Returns x in floats, plus zeros whose batch axis comes from an input's values."""
        x = self._cast(x, np.float32)
        fixed = tuple(dim if is_static(dim) else 1 for dim in shape)
        zeros = self._g.constant(np.zeros(fixed), np.float32)
        if not is_static(*shape):
            rows = self._reshaped(self._zeros, tuple(1 if is_static(dim) else dim for dim in shape))
            zeros = self._op("Add", [rows, zeros], shape)
        return self._op("Add", [zeros, x], shape)

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self._op("Reshape", [x, self._target(shape)], shape)

    def _target(self, shape: Shape) -> Value:
        return self._g.ints([dim if is_static(dim) else -1 for dim in shape])

    def _cast(self, x: Value, dtype: DTypeLike) -> Value:
        return x if x.dtype == dtype else self._op("Cast", [x], x.shape, dtype, to=element_type(dtype))

    def _op(
        self,
        op: str,
        inputs: Sequence[Value],
        shape: Shape,
        dtype: DTypeLike | None = None,
        **attributes: object,
    ) -> Value:
        result = Value(shape, np.dtype(dtype or inputs[0].dtype))
        self._g.append(op, inputs, [result], attributes)
        return result
