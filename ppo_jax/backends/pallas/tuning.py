"""Decides how the kernels divide their work."""

import itertools
from dataclasses import dataclass

from ppo_jax.backends.pallas.mlp import Mlp, widest
from ppo_jax.errors import UsageError

MIN_SIDE = 16  # of any operand of a matrix product in Triton

_HELD_WEIGHTS = 10_240  # their gradient takes 80 of a thread's 255 registers
_SHARED_KIB = {"8.0": 163, "9.0": 227, "10.0": 227}  # a program's shared memory, by compute capability
_LEAST_SHARED_KIB = 99


@dataclass(frozen=True)
class Tuning:
    """The kernels' block sizes and their form. None changes a result beyond rounding.

    Attributes:
        rows: Samples that a program works on at once. A warp takes 16.
        warps: Groups of 32 threads in a program.
        stages: The depth to which Triton prefetches in a program's loop.
        programs: The most programs that share a minibatch, unless `streamed`.
        chunk: The widest piece in which a layer is multiplied.
        streamed: For networks whose gradient does not fit in registers. A program takes `rows` samples
            only, reads each chunk of weights as it needs it, and leaves the weights' gradients to XLA.
    """

    rows: int = 64
    warps: int = 4
    stages: int = 2
    programs: int = 256
    chunk: int = 64
    streamed: bool = False

    def __post_init__(self) -> None:
        for name, least in (("rows", MIN_SIDE), ("chunk", MIN_SIDE), ("warps", 1)):
            value = getattr(self, name)
            if value < least or value & (value - 1):
                raise UsageError(f"Tuning.{name} is {value}. Use a power of two from {least} up.")
        for name in ("stages", "programs"):
            if getattr(self, name) < 1:
                raise UsageError(f"Tuning.{name} is {getattr(self, name)}. Use 1 or more.")

    @classmethod
    def of(cls, mlp: Mlp, capability: str = "") -> "Tuning":
        """Returns a tuning for a GPU of this compute capability, or by default for any from Ampere on."""
        widths = [sum(size for _, size in slices(width, cls.chunk)) for width in widest(mlp.bodies)]
        features, *hidden, outputs = (*widths, side(mlp.outputs))
        first, *later = (a * b for a, b in itertools.pairwise((features, *hidden, outputs)))
        # Fitted from above to what XLA's compiler allots: the weights' 16-bit copies, and a pass's rows.
        weight_bytes = 4 * first + (4 if mlp.activation == "tanh" else 6) * sum(later)
        row_bytes = 5 * features + 4 * sum(hidden) + 6 * outputs + 192
        shared_bytes = 1024 * _SHARED_KIB.get(capability, _LEAST_SHARED_KIB)
        fits = weight_bytes + cls.rows * row_bytes <= shared_bytes and first + sum(later) <= _HELD_WEIGHTS
        # With a second stage, the products' sums of some networks overflow the tensor memory of a B200.
        has_tensor_memory = capability.partition(".")[0] in ("10", "11")
        return cls(stages=1 if has_tensor_memory else cls.stages, streamed=not fits)

    def split_rows(self, rows: int, programs: int) -> tuple[int, int]:
        """Shares `rows` among at most `programs`: how many are used, and the passes that each makes."""
        passes = -(-rows // self.rows)
        each = 1 if self.streamed else -(-passes // max(programs, 1))
        return -(-passes // each), each


def side(size: int) -> int:
    """Returns the least size that Triton can multiply and that holds `size`."""
    return max(MIN_SIDE, 1 << (size - 1).bit_length())


def slices(width: int, chunk: int) -> list[tuple[int, int]]:
    """Returns the start and padded size of each chunk of a layer."""
    return [(start, side(min(chunk, width - start))) for start in range(0, width, chunk)]
