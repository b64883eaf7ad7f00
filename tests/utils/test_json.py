import json

import numpy as np
import pytest

from ppo_jax.utils.json import array_to_json, json_safe, json_text


def test_measurements_become_python_values_with_null_for_no_result():
    row = {"step": np.int64(8), "a": {"b": (np.float32("nan"), np.True_)}, "c": np.array([0.5, -np.inf])}
    assert json.dumps(json_safe(row)) == '{"step": 8, "a": {"b": [null, true]}, "c": [0.5, null]}'


def test_parameters_keep_infinity_and_get_the_fewest_digits():
    assert array_to_json(np.array([[0.1, -np.inf]], np.float32)) == [[0.1, "-inf"]]
    assert json.dumps(array_to_json(np.array(3, np.int32))) == "3"


def test_a_json_file_is_never_written_with_nan():
    assert json_text({"a": 1}) == '{\n  "a": 1\n}\n'
    with pytest.raises(ValueError):
        json_text({"a": float("nan")})
