"""These tests find the first bad row of a recording, within a chunk and across chunks."""

import numpy as np
import pytest

from ppo_jax.utils import rows


@pytest.mark.parametrize("bad_row", range(11))
def test_the_first_bad_row_is_found(monkeypatch, bad_row):
    def check(values):
        return f"up to {values.max()}" if values.max() >= 2 * bad_row else None

    monkeypatch.setattr(rows, "_CHUNK_VALUES", 8)
    expected = (bad_row, f"up to {2 * bad_row + 1}") if bad_row < 10 else None
    assert rows.first_bad_row(check, np.arange(20).reshape(10, 2)) == expected
