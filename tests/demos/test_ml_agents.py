"""These tests read `.demo` files that are written here from scripted steps."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.unity_game import field, floats, observation, varint
from bench.unity_sensors import Package, Picture
from ppo_jax import UsageError
from ppo_jax.demos import files
from ppo_jax.envs.ml_agents_demo import read_demo

# What the agent sees, the action and the reward that led to it, and whether it is done.
RECORDS = [
    (1.0, 0, 0.0, False),
    (2.0, 2, 0.5, False),
    (3.0, 1, 1.0, True),
    (7.0, 0, 0.0, False),
    (8.0, 2, 0.25, False),
]


def demo(is_old=False, sensor=None):
    def framed(message):
        return varint(len(message)) + message

    def step(seen, action, reward, done):
        agent = (
            field(7, reward) + field(8, done) + field(13, sensor or field(1, [1]) + field(4, floats([seen])))
        )
        return field(1, agent) + field(
            2, field(1, struct.pack("<f", action)) if is_old else field(7, [action])
        )

    behavior = field(7, "Walker") + (field(3, [3]) if is_old else field(9, field(3, [3])))
    header = framed(field(1, 1) + field(3, len(RECORDS))).ljust(33, b"\0")
    return header + framed(behavior) + b"".join(framed(step(*x)) for x in RECORDS) + b"\x09stray"


@pytest.mark.parametrize("is_old", [False, True])
def test_each_observation_gets_the_action_that_answers_it(tmp_path, is_old):
    for name in ("a.demo", "b.demo"):
        (tmp_path / name).write_bytes(demo(is_old))
    arrays = {name: x.ravel().tolist() for name, x in files.read(str(tmp_path / "a.demo")).items()}
    assert arrays == {
        "obs": [1, 2, 7],
        "action": [2, 1, 2],
        "action_mask": [True] * 9,
        "reward": [0.5, 1, 0.25],
        "ended": [False, True, True],
    }
    assert len(files.read(str(tmp_path))["ended"]) == 6 and len(files.digest([str(tmp_path)])) == 32


@pytest.mark.parametrize(
    ("version", "kind", "is_compressed", "order"),
    [
        ("2.0.1", "grid", False, None),
        ("3.0.0", "grey-stack", False, "interleaved"),
        ("4.0.1", "camera", False, "planar"),
        ("3.0.0", "one-tag-grid", True, None),
        ("3.0.0", "grid-stack", True, None),
    ],
)
def test_images_are_those_that_a_model_is_fed(tmp_path, version, kind, is_compressed, order):
    picture, package = Picture(kind, 1, True, is_compressed), Package(version)
    (path := tmp_path / "a.demo").write_bytes(demo(sensor=observation(picture.name, picture.sent(package))))
    seen = read_demo(path, 2**20, {"demo_pixel_order": order})["obs"][0]
    np.testing.assert_allclose(seen / (255 if is_compressed else 1), picture.fed(package), atol=1e-6)
    if order:
        with pytest.raises(UsageError, match=r"Set env\.kwargs\.demo_pixel_order="):
            files.read(str(path))


def test_a_file_that_was_cut_short_is_refused(tmp_path):
    (path := tmp_path / "a.demo").write_bytes(demo()[:-20])
    with pytest.raises(UsageError, match="Record it again"):
        files.read(str(path))


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_read_or_named(tmp_path_factory, changes):
    data = bytearray(demo())
    for place, byte in changes:
        data[place % len(data)] = byte
    (path := tmp_path_factory.mktemp("demo") / "a.demo").write_bytes(data)
    with contextlib.suppress(UsageError):
        assert len({len(x) for x in files.read(str(path)).values()}) == 1
