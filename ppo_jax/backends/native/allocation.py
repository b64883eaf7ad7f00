"""Hands out places in the kernels' memory: for packed parameters, and for the arrays of each sample."""

import collections
import itertools

from ppo_jax.backends.native import records
from ppo_jax.backends.native.build import InstructionSet
from ppo_jax.backends.native.records import Matrix, Path, Tensor

_CACHE_LINE = 16  # floats


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def row_stride(width: int) -> int:
    """Returns an odd number of cache lines, which spreads a matrix's rows over all cache sets."""
    return round_up(width, _CACHE_LINE) | _CACHE_LINE


class Arena:
    """Memory that is handed out from its start on.

    Attributes:
        end: Where the next piece starts. To reuse memory, set it back.
        size: The most that has been in use.
    """

    def __init__(self) -> None:
        self.end = self.size = 0

    def take(self, count: int) -> int:
        start, self.end = self.end, self.end + count
        self.size = max(self.size, self.end)
        return start

    def tensor(self, width: int, has_grad: bool = False, rows: int = 1) -> Tensor:
        """Takes so many `rows` for each sample, and perhaps as many for their gradient."""
        stride = row_stride(width)
        return Tensor(width, stride, self.take(rows * stride), self.take(rows * stride) if has_grad else -1)


class Parameters:
    """Places parameters as src/weights.h packs them, in the order in which they are asked for."""

    def __init__(self, isa: InstructionSet) -> None:
        self.lanes, self._strip = isa.lanes, isa.lanes * isa.block_vectors
        self.matrices: list[Matrix] = []
        self.packed, self.transposed = Arena(), Arena()
        self._sizes = collections.Counter[Path]()

    def matrix(
        self, path: Path, rows: int, width: int, groups: int = 1, flows: bool = False, is_head: bool = False
    ) -> Matrix:
        """Places the next `rows` of a parameter. If a gradient `flows` through them, their transpose too."""
        columns, padded_rows = groups * round_up(width, self.lanes), round_up(rows, self.lanes)
        size = width * padded_rows if is_head else self._in_strips(rows, columns)
        at = self.packed.take(round_up(size, _CACHE_LINE))
        has_transpose = flows and not is_head
        transposed_at = self.transposed.take(self._in_strips(columns, padded_rows)) if has_transpose else -1
        place = records.FlatPlace(path, self._sizes[path])
        self._sizes[path] += rows * groups * width
        self.matrices.append(Matrix(rows, groups, width, is_head, place, at, transposed_at))
        return self.matrices[-1]

    def flat_size(self) -> int:
        return self._sizes.total()

    def flat_starts(self) -> dict[Path, int]:
        """Returns where each parameter starts when jax flattens them, which it does in order of name."""
        paths = sorted(self._sizes)
        return dict(
            zip(paths, itertools.accumulate(map(self._sizes.__getitem__, paths), initial=0), strict=False)
        )

    def _in_strips(self, rows: int, columns: int) -> int:
        return rows * (columns if columns <= self._strip else round_up(columns, self._strip))
