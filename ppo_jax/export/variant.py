"""Names the smaller forms of a model, in file names and in metadata. It does not import jax."""

from collections.abc import Mapping
from typing import NamedTuple

# By the type in which matrices are stored, how far rounding them may move an output on average.
MEAN_TOLERANCES = {"float16": 0.005, "int8": 0.05}


class Variant(NamedTuple):
    """Says what a model leaves out, and how it stores its weights.

    Attributes:
        lean: It has no critic and no statistics.
        weights: The type of its matrices and kernels: float32, or a key of `MEAN_TOLERANCES`.
        deterministic: It has no sampled outputs, and so no random operator.
    """

    lean: bool = False
    weights: str = "float32"
    deterministic: bool = False

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Variant":
        return cls(
            lean=metadata.get("lean") == "true",
            weights=metadata.get("weights", "float32"),
            deterministic=metadata.get("deterministic") == "true",
        )

    @property
    def is_rounded(self) -> bool:
        """Whether its weights differ from the checkpoint's."""
        return self.weights != "float32"

    @property
    def metadata(self) -> dict[str, str]:
        """The entries that mark a model as this variant. A full model has none."""
        flags = {"lean": self.lean, "deterministic": self.deterministic}
        entries = {name: "true" for name, is_set in flags.items() if is_set}
        return entries | ({"weights": self.weights} if self.is_rounded else {})

    @property
    def suffix(self) -> str:
        """The end of a file's default name, such as `.lean.int8.onnx`."""
        marks = ".lean" * self.lean + ".deterministic" * self.deterministic
        return marks + f".{self.weights}" * self.is_rounded + ".onnx"


FULL = Variant()  # what a run keeps for each checkpoint
