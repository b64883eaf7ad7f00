"""Defines the protobuf messages of ML-Agents, with only the fields that are used.

A packed list of floats or bools is declared as bytes, which is the same on the wire and goes straight into
numpy. A map is declared as the list of entries that it is on the wire.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PROTOCOL_VERSION = "1.5.0"
OK, CLOSED = 200, 400  # the status of an envelope
RESET = 1  # a command; the default, 0, is a step
PNG = 1  # a compression
CONTINUOUS = 1  # the kind of an old behavior's actions

# By message: each field's name, number and type. A type that ends in * is repeated.
_MESSAGES = {
    "Envelope": "header 1 Header, output 2 Output, input 3 Input",
    "Header": "status 1 int32",
    "Output": "step 1 StepOutput, init 2 InitOutput",
    "Input": "step 1 StepInput, init 2 InitInput",
    "InitInput": "seed 1 int32, protocol 2 string, package 3 string, capabilities 4 Capabilities, "
    "areas 5 int32",
    "InitOutput": "protocol 2 string, behaviors 5 Behavior*, package 7 string, capabilities 8 Capabilities",
    "Capabilities": "base 1 bool, joined_pngs 2 bool, channel_map 3 bool, hybrid_actions 4 bool, "
    "variable_length 6 bool, groups 7 bool",
    "Behavior": "old_sizes 3 int32*, old_kind 6 int32, name 7 string, actions 9 ActionSpec",
    "ActionSpec": "continuous 1 int32, branches 3 int32*",
    "StepOutput": "behaviors 2 AgentsEntry*, side_channels 3 bytes",
    "AgentsEntry": "key 1 string, value 2 Agents",
    "Agents": "agents 1 Agent*",
    "Agent": "reward 7 float, done 8 bool, truncated 9 bool, id 10 int32, forbidden 11 bytes, "
    "observations 13 Observation*, group 14 int32, group_reward 15 float",
    "Observation": "shape 1 int32*, compression 2 int32, pngs 3 bytes, floats 4 Floats, "
    "channel_map 5 int32*, axis_kinds 6 int32*, kind 7 int32, name 8 string",
    "Floats": "data 1 bytes",
    "StepInput": "behaviors 1 ActionsEntry*, command 4 int32, side_channels 5 bytes",
    "ActionsEntry": "key 1 string, value 2 Actions",
    "Actions": "actions 1 Action*",
    "Action": "old_values 1 bytes, continuous 6 bytes, discrete 7 int32*",
    "DemoHeader": "version 1 int32, steps 3 int32",
    "DemoStep": "agent 1 Agent, action 2 Action",
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", syntax="proto3")
    field_type: Any = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, written in map(str.split, fields.split(",")):
            kind = written.removesuffix("*")
            message.field.add(
                name=name,
                number=int(number),
                label=field_type.LABEL_REPEATED if written != kind else field_type.LABEL_OPTIONAL,
                type=field_type.TYPE_MESSAGE
                if kind in _MESSAGES
                else getattr(field_type, f"TYPE_{kind.upper()}"),
                type_name=f".{kind}" if kind in _MESSAGES else None,
            )
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
Envelope, Behavior, DemoHeader, DemoStep = (
    _CLASSES[x] for x in ("Envelope", "Behavior", "DemoHeader", "DemoStep")
)
