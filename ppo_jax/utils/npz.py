"""This module reads `.npz` files that may come from anyone: with a size limit, and without unpickling."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ppo_jax.errors import UsageError

# zipfile raises RuntimeError for an encrypted member. MemoryError comes from a damaged array header.
_BAD_FILE_ERRORS = (ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path, max_bytes: int, size_hint: str) -> dict[str, np.ndarray]:
    """Returns the arrays of a file written by `numpy.savez` or `numpy.savez_compressed`, by name.

    An `OSError` is left to the caller, who knows which flag or setting named the file.

    Args:
        max_bytes: The limit on the unpacked size. It is checked before any array is read.
        size_hint: A sentence that tells the user how to get under the limit.
    """
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            # zipfile never unpacks more than the size that a member declares.
            if sum(member.file_size for member in archive.infolist()) <= max_bytes:
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                    return dict(arrays)
    except _BAD_FILE_ERRORS as error:
        raise UsageError(f"{path} is not arrays of numbers from numpy.savez: {error}") from None
    raise UsageError(f"{path} unpacks to over the limit of {max_bytes / 2**30:g} GiB. {size_hint}")
