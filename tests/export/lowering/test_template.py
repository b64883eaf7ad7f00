"""These tests check that a template writes a valid model for any weights, and refuses wrong ones."""

import io
import sys

import jax
import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ppo_jax.errors import UsageError
from ppo_jax.export.lowering.convert import lower
from ppo_jax.export.lowering.template import append_metadata


def layer(weights, inputs, noise):
    return {"y": inputs["x"] @ weights["dense"][0] * weights["y"] + 1}


def draw_weights(seed, width=5):
    rng = np.random.default_rng(seed)
    return {"dense": [rng.random((3, width), np.float32)], "y": np.float32(seed + 2), "unused": np.int32([1])}


def template_for(weights):
    return lower(layer, weights, {"x": jax.ShapeDtypeStruct((3,), np.float32)}, {})


def written(template, weights):
    file = io.BytesIO()
    template.write(file, weights)
    return file.getvalue()


@pytest.mark.parametrize("width", [1, 11, 100_000])  # lengths of one to three bytes; more than one chunk
def test_one_template_gives_a_valid_model_for_any_weights(width):
    template = template_for(jax.eval_shape(lambda: draw_weights(0, width)))
    x = np.float32([[1, 2, 3]])
    for weights in (draw_weights(1, width), draw_weights(2, width)):
        data = written(template, weights)
        model = onnx.load_from_string(data)
        onnx.checker.check_model(model, full_check=True)
        assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [15])
        assert model.ByteSize() == len(data)  # protobuf would frame it no differently
        assert {tensor.name for tensor in model.graph.initializer} == {"dense.0", "y_0", "constant_0"}
        (y,) = ort.InferenceSession(data).run(None, {"x": x})
        np.testing.assert_allclose(y, x @ weights["dense"][0] * weights["y"] + 1, rtol=1e-6)


def test_the_bytes_depend_on_the_weights_values_alone():
    weights = draw_weights(0)
    data = written(template_for(weights), weights)
    by_column = {**weights, "dense": [np.asfortranarray(weights["dense"][0])]}
    assert written(template_for(weights), by_column) == data
    assert written(template_for(weights), jax.device_put(weights)) == data


def test_weights_are_handed_to_the_file_without_a_copy_or_an_import():
    class Recorder(list):
        write = list.append

    weights, pieces = draw_weights(0), Recorder()
    template, modules = template_for(weights), set(sys.modules)
    template.write(pieces, weights)
    assert any(np.shares_memory(np.frombuffer(piece, np.uint8), weights["dense"][0]) for piece in pieces)
    assert set(sys.modules) == modules


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dense": [np.zeros((5, 3), np.float32)]}, r"dense.0 is float32\[5, 3\], .* float32\[3, 5\]"),
        ({"dense": [np.zeros((3, 5), np.float64)]}, "is float64"),
        ({"dense": [np.zeros((3, 5), ">f4")]}, "is >f4"),
        ({"unused": np.int32([1, 2])}, "unused is int32"),
        ({"extra": np.float32(0)}, "laid out as"),
    ],
)
def test_wrong_weights_are_refused_before_anything_is_written(change, words):
    file = io.BytesIO()
    with pytest.raises(UsageError, match=words):
        template_for(draw_weights(0)).write(file, {**draw_weights(0), **change})
    assert file.getvalue() == b""


def test_a_model_past_two_gigabytes_is_refused_at_once():
    def weights(width):
        return {**draw_weights(0), "dense": [jax.ShapeDtypeStruct((3, width), np.float32)]}

    template_for(weights(178_000_000))
    with pytest.raises(UsageError, match=r"would take 2,148,000,\d\d\d bytes"):
        template_for(weights(179_000_000))


def test_metadata_is_appended_to_a_written_model(tmp_path):
    path, weights = tmp_path / "model.onnx", draw_weights(0)
    with path.open("wb") as file:
        template_for(weights).write(file, weights)
        append_metadata(file, {"step": "7"})
    with path.open("r+b") as file:
        append_metadata(file, {"env_id": "迷路 " * 100, "empty": ""})
    onnx.checker.check_model(path, full_check=True)
    metadata = ort.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert metadata == {"step": "7", "env_id": "迷路 " * 100, "empty": ""}
