"""Writes ONNX files from a template, without holding up the training thread.

Protobuf holds the GIL for as long as it serializes. So all but the weights is serialized once, and `write`
frames each weight's buffer by hand and passes it to the file, which releases the GIL.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import onnx
from jax.tree_util import PyTreeDef, tree_flatten

from ppo_jax.errors import UsageError
from ppo_jax.export.lowering.graph import OPSET, element_type
from ppo_jax.version import __version__

IR_VERSION = 8
MAX_BYTES = 2**31 - 2**20  # protobuf's limit, less room for metadata
_CHUNK_BYTES = 2**20  # a file in memory keeps the GIL while it copies


@dataclass(frozen=True)
class WeightSlot:
    """Describes one leaf of the weights. An unused one is checked, but not written."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    used: bool = True  # whether the graph reads it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _field_header(number: int, length: int) -> bytes:
    """Returns what protobuf puts before `length` bytes of a field: its tag, then the length as a varint."""
    header = bytearray([number << 3 | 2])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def _initializer_header(slot: WeightSlot) -> bytes:
    """Returns the bytes of an initializer field, up to where the tensor's raw data starts."""
    tensor = onnx.TensorProto(name=slot.name, dims=slot.shape, data_type=element_type(slot.dtype))
    start = tensor.SerializeToString() + _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, slot.nbytes)
    return _field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + slot.nbytes) + start


class Template:
    """A serialized ONNX model that lacks only the values of its weights.

    Args:
        graph: The graph, without initializers.
        constants: The initializers that do not depend on the weights.
        slots: One for each leaf of `tree`.
        tree: The structure of the weights.
    """

    def __init__(
        self,
        graph: onnx.GraphProto,
        constants: Mapping[str, np.ndarray],
        slots: Sequence[WeightSlot],
        tree: PyTreeDef,
    ) -> None:
        self.graph = graph
        self._slots, self._tree = tuple(slots), tree
        self._headers = {index: _initializer_header(slot) for index, slot in enumerate(slots) if slot.used}
        body = [graph.SerializeToString()]
        for name, array in constants.items():
            body += [_initializer_header(WeightSlot(name, array.shape, array.dtype)), array.tobytes()]
        size = sum(map(len, body))
        size += sum(len(header) + slots[index].nbytes for index, header in self._headers.items())
        if size > MAX_BYTES:
            raise UsageError(
                f"The ONNX model would take {size:,} bytes, and one file holds at most {MAX_BYTES:,} (2 GB). "
                "Use a smaller network."
            )
        model = onnx.ModelProto(
            ir_version=IR_VERSION,
            opset_import=[onnx.helper.make_opsetid("", OPSET)],
            producer_name="ppo_jax",
            producer_version=__version__,
        )
        # One graph field spans the weights too: not every reader merges a field that comes twice.
        graph_header = _field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, size)
        self._start = b"".join([model.SerializeToString(), graph_header, *body])

    def write(self, file: BinaryIO, weights: Any) -> None:
        """Writes a complete model to a buffered file. Wrong weights are refused before the first byte."""
        leaves, tree = tree_flatten(weights)
        if tree != self._tree:
            raise UsageError(f"The weights are laid out as {tree}, but the model was made for {self._tree}.")
        arrays = [np.asarray(leaf) for leaf in leaves]
        for slot, array in zip(self._slots, arrays, strict=True):
            if (array.shape, array.dtype) != (slot.shape, slot.dtype):
                raise UsageError(
                    f"The weight {slot.name} is {array.dtype}{list(array.shape)}, "
                    f"but the model was made for {slot.dtype}{list(slot.shape)}."
                )
        file.write(self._start)
        for index, header in self._headers.items():
            file.write(header)
            data = arrays[index].ravel().view(np.uint8).data  # no copy, if the array is contiguous
            for start in range(0, len(data), _CHUNK_BYTES):
                file.write(data[start : start + _CHUNK_BYTES])


def append_metadata(file: BinaryIO, metadata: Mapping[str, str]) -> None:
    """Appends metadata to a written model, which must not have these keys yet."""
    entries = [onnx.StringStringEntryProto(key=key, value=value) for key, value in metadata.items()]
    file.seek(0, io.SEEK_END)
    file.write(onnx.ModelProto(metadata_props=entries).SerializeToString())
