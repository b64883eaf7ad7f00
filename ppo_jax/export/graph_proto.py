"""A finished graph in ONNX's own terms: only the nodes that the outputs need, with every tensor named."""

from collections import Counter
from collections.abc import Iterable, Mapping

import onnx

from ppo_jax.export.graph import Graph, Node, Value, element_type, is_static


def type_of(x: Value) -> onnx.TypeProto:
    dims = [int(dim) if is_static(dim) else None if dim is None else str(dim) for dim in x.shape]
    return onnx.helper.make_tensor_type_proto(element_type(x.dtype), dims)


def node_proto(node: Node, names: Mapping[Value, str]) -> onnx.NodeProto:
    inputs, outputs = [names[x] for x in node.inputs], [names[x] for x in node.outputs]
    return onnx.helper.make_node(node.op, inputs, outputs, name=outputs[0], **node.attributes)


def _needed(nodes: list[Node], outputs: Iterable[Value]) -> list[Node]:
    live, needed = set(outputs), []
    for node in reversed(nodes):
        if live.intersection(node.outputs):
            live.update(node.inputs)
            needed.append(node)
    return needed[::-1]


def graph_proto(
    graph: Graph, inputs: Mapping[str, Value], outputs: Mapping[str, Value], weights: Mapping[Value, str]
) -> tuple[onnx.GraphProto, dict[Value, str]]:
    """The graph without initializers, and the names of the constants and weights that it reads."""
    names = {x: name for name, x in inputs.items()}
    for name, x in outputs.items():
        if x.node is None or x in names:  # a tensor has one name, and an output must come from a node
            source, x = x, Value(x.shape, x.dtype)
            graph.append("Identity", [source], [x], {})
        names[x] = name
    boundary = {name: x for x, name in names.items()}
    taken, counts = set(boundary), Counter[str]()

    def give_name(x: Value, stem: str, numbered: bool = True) -> None:
        name = stem
        while numbered or name in taken:
            name, numbered = f"{stem}_{counts[stem]}", False
            counts[stem] += 1
        names[x] = name
        taken.add(name)

    nodes = _needed(graph.nodes, (boundary[name] for name in outputs))
    initializers, inner = {}, []
    for node in nodes:
        for x in node.inputs:
            if x not in names:
                give_name(x, weights.get(x, "constant"), numbered=x not in weights)
                initializers[x] = names[x]
        for x in node.outputs:
            if x not in names:
                give_name(x, node.op.lower())
                inner.append(x)

    def described(values: Iterable[Value]) -> list[onnx.ValueInfoProto]:
        return [onnx.helper.make_value_info(names[x], type_of(x)) for x in values]

    proto = onnx.helper.make_graph(
        [node_proto(node, names) for node in nodes],
        "policy",
        described(inputs.values()),
        described(boundary[name] for name in outputs),
        value_info=described(inner),
    )
    return proto, initializers
