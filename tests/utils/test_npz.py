"""These tests check that the `.npz` reader keeps to its limit, never unpickles, and names a damaged file."""

import io
import zipfile

import numpy as np
import pytest

from ppo_jax.errors import UsageError
from ppo_jax.utils.npz import read_npz

HINT = "Save less."
HEADER_BYTES = 128  # of one array in the .npy format


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_keep_their_names_shapes_and_dtypes(tmp_path, save):
    save(tmp_path / "a.npz", **{"obs.eye": np.uint8([[1, 2]]), "ended": [True]})
    arrays = read_npz(tmp_path / "a.npz", 1000, HINT)
    assert {name: (x.tolist(), x.dtype.name) for name, x in arrays.items()} == {
        "obs.eye": ([[1, 2]], "uint8"),
        "ended": ([True], "bool"),
    }


def test_the_limit_is_on_the_unpacked_size_of_all_arrays_and_nothing_is_read_past_it(tmp_path, monkeypatch):
    path, size = tmp_path / "a.npz", 2 * (HEADER_BYTES + 2**20)
    np.savez_compressed(path, a=np.zeros(2**20, np.uint8), b=np.zeros(2**20, np.uint8))
    assert path.stat().st_size < 10_000
    assert set(read_npz(path, size, HINT)) == {"a", "b"}
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("An array was read."))
    with pytest.raises(UsageError, match=r"a.npz unpacks to over the limit of .* GiB\. Save less\.$"):
        read_npz(path, size - 1, HINT)


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "unpickled").mkdir, ()

    np.savez(tmp_path / "a.npz", obs=np.array([MakesFolder()], object))
    with pytest.raises(UsageError, match="allow_pickle"):
        read_npz(tmp_path / "a.npz", 10_000, HINT)
    assert not (tmp_path / "unpickled").exists()


def archive_of_header(shape):
    """Returns an archive whose one array has a header and no data."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open("obs.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue()


DAMAGES = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-30],
    "overwritten": lambda data: data[:57] + b"\xff" * 40 + data[97:],
    "no data": lambda data: archive_of_header((10,)),
    "impossible shape": lambda data: archive_of_header((2**58,)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_refused(tmp_path, damage):
    np.savez_compressed(path := tmp_path / "a.npz", obs=np.arange(100))
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    with pytest.raises(UsageError, match=r"a\.npz is not arrays of numbers from numpy\.savez"):
        read_npz(path, 10_000, HINT)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_changed_byte_gives_other_numbers_or_another_error(tmp_path, save):
    expected = np.zeros(2000, np.int64)  # more than zipfile reads ahead
    save(path := tmp_path / "a.npz", obs=expected)
    data, refusals = path.read_bytes(), 0
    for position in {*range(190), *range(len(data) - 90, len(data))}:
        path.write_bytes(data[:position] + bytes([data[position] ^ 12]) + data[position + 1 :])
        try:
            arrays = read_npz(path, 10**6, HINT)
        except UsageError:
            refusals += 1
        else:
            np.testing.assert_array_equal(arrays["obs"], expected, strict=True)
    assert refusals > 100
