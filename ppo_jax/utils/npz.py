"""Reads `.npz` files that may come from anyone: with a size limit, and without unpickling."""

import zipfile
from pathlib import Path

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.utils.foreign_files import refuse_foreign_model


def read_npz(path: Path, max_bytes: int, size_hint: str) -> dict[str, np.ndarray]:
    """Returns the arrays of a file written by `numpy.savez` or `numpy.savez_compressed`, by name.

    An `OSError` from opening it is left to the caller, who knows which flag or setting named the file.

    Args:
        max_bytes: The limit on the unpacked size. It is checked before any array is read.
        size_hint: A sentence that tells the user how to get under the limit.
    """
    refuse_foreign_model(path, path)
    with path.open("rb") as file:
        if file.read(2) not in (b"PK", b""):
            raise UsageError(f"{path} is not an .npz file. Save the arrays with numpy.savez.")
        try:
            with zipfile.ZipFile(file) as archive:
                # zipfile never unpacks more than the size that a member declares.
                if sum(member.file_size for member in archive.infolist()) <= max_bytes:
                    # numpy stops where an array's header says, so it may never reach the checksum.
                    if damaged := archive.testzip():
                        raise zipfile.BadZipFile(f"{damaged} is damaged")
                    with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                        return dict(arrays)
        except Exception as error:  # the errors of zipfile, its codecs and numpy's parser share no base class
            reason = str(error).rstrip(".") or "it ends early"
            raise UsageError(
                f"{path} is not arrays of numbers from numpy.savez: {reason}. Copy or save it again."
            ) from None
    raise UsageError(f"{path} unpacks to over the limit of {max_bytes / 2**30:g} GiB. {size_hint}")
