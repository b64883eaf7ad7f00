"""These tests decode messages that the stand-in game's own encoder wrote."""

import contextlib
import io
import struct

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bench.unity_game import STATISTICS, Game, field, floats, parser, step_message
from ppo_jax import UsageError
from ppo_jax.envs import unity_package
from ppo_jax.envs.adapters.unity import messages, side_channels
from ppo_jax.envs.adapters.unity.behavior import UnityBehavior
from ppo_jax.envs.adapters.unity.options import ImageFormat, UnityOptions
from ppo_jax.envs.adapters.unity.sensors import Sensor
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.metrics import Statistic


def png(*colour, size=(3, 2)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def decoded(shape, content, package="3.0.0"):
    images = ImageFormat.of_game(UnityOptions(), package)
    (observation,) = messages.DemoStep.FromString(
        field(1, field(13, field(1, shape) + content))
    ).agent.observations
    return Sensor(observation, images).decode([observation])[0]


@pytest.mark.parametrize(
    ("shape", "pngs", "channel_map", "expected"),
    [
        ([3, 2, 3], png(10, 20, 60), [], [10, 20, 60]),
        ([2, 3, 1], png(10, 20, 60), [], [30]),
        ([4, 2, 3], png(1, 2, 3) + png(4, 5, 6), [], [1, 2, 3, 4]),
        ([2, 2, 3], png(1, 2, 3) + png(4, 5, 6), [0, 0, 0, -1, 1, -1], [2, 5]),
    ],
)
def test_pngs_become_the_sensors_channels(shape, pngs, channel_map, expected):
    image = decoded(shape, field(2, 1) + field(3, pngs) + field(5, channel_map))
    np.testing.assert_equal(image, np.broadcast_to(np.uint8(expected)[:, None, None], (len(expected), 2, 3)))


@pytest.mark.parametrize(
    ("package", "sent"), [("3.0.0", [1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 6, 12]), ("4.0.1", range(1, 13))]
)
def test_floats_are_in_the_order_of_the_package(package, sent):
    image = decoded([2, 2, 3], field(4, floats(list(sent))) + field(6, [1, 2, 2]), package)
    assert image.tolist() == [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [10, 11, 12]]]


@given(st.text("0134.-exp", max_size=12))
def test_only_a_version_tells_an_order(text):
    numbers = text.partition("-")[0].split(".")
    if unity_package.pixel_order(text):
        assert len(numbers) == 3 and unity_package.version(text) == tuple(map(int, numbers))


def test_an_older_games_floats_become_channels_first():
    values = np.arange(24.0).reshape(2, 3, 4)
    image = decoded([2, 3, 4], field(4, floats(values.ravel().tolist())), package="1.0.8")
    assert image.shape == (4, 2, 3) and image[3, 1, 0] == values[1, 0, 3]


@pytest.mark.parametrize(
    ("shape", "pngs", "message"),
    [
        ([3, 3, 3], png(0, 0, 0), "an image of 3 x 2"),
        ([3, 3, 2], png(0, 0, 0), "A grid sensor must be square"),
        ([3, 4096, 4096], b"", "The limit is 16,777,216"),
        ([3, 2, 3], png(0, 0, 0)[:-26], "damaged"),
    ],
)
def test_a_wrong_image_is_named(shape, pngs, message):
    with pytest.raises(EnvApiError, match=message):
        decoded(shape, field(2, 1) + field(3, pngs) + field(6, [1, 2, 2]))


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4))
def test_a_damaged_message_is_read_or_named(changes):
    game = Game(parser().parse_args(["--camera", "--agents", "1"]))
    game.run_until_asked()
    data = bytearray(field(2, step_message(game, set())))
    for place, byte in changes:
        data[place % len(data)] = byte
    with contextlib.suppress(DecodeError, EnvApiError):
        output = messages.Envelope.FromString(bytes(data)).output
        for description, entry in zip(output.init.behaviors, output.step.behaviors, strict=False):
            if agents := entry.value.agents[:]:
                behavior = UnityBehavior(description, agents[0], ImageFormat.of_game(UnityOptions(), "4.0.0"))
                behavior.masks(agents)
                assert all(len(x) == len(agents) for x in behavior.observations(agents).values())


@given(st.binary(max_size=40))
def test_statistics_are_read_and_damaged_ones_are_named(rest):
    record = STATISTICS + struct.pack("<ii3sfi", 15, 3, b"a/b", 1.5, 2)
    with contextlib.suppress(EnvApiError):
        assert side_channels.StatisticsReader().read(record + STATISTICS + rest)[0] == Statistic(
            "a/b", 1.5, "sum"
        )
    assert side_channels.StatisticsReader().read(record) == [Statistic("a/b", 1.5, "sum")]


def test_a_choice_is_drawn_here_and_a_dropped_parameter_is_refused():
    parameters = side_channels.Parameters({"fixed": 1}, [{"size": {"choice": [2, 3]}}])
    parameters.select(1)
    game = Game(parser().parse_args([]))
    drawn = [x for _ in range(20) for x in game.apply_side_channels(parameters.records(only_drawn=True))]
    assert {x["size"][0] for x in drawn} == {2, 3}
    with pytest.raises(UsageError, match=r"curriculum\[1\] leaves out size"):
        side_channels.Parameters({}, [{"size": 1}, {}])
