"""A model's pickles are read as data: nothing in them runs, and damage gives a message."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

import ppo_jax as pj
from ppo_jax.importers.models import pickles
from tests.importers.models.importing import Imported
from tests.importers.models.test_sb3 import TORQUE, VECTOR, saved

CHECKPOINT = Path(__file__).parents[2] / "fixtures/rsl_rl/version-3.pt"


class Trap:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w').close()",)


def with_members(source, path, **members):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, members.get(name.rpartition("/")[2].replace(".", "_")) or old.read(name))
    return path


def torch_bytes(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_code_in_any_part_of_a_model_is_not_run(tmp_path):
    sprung, model, path = tmp_path / "sprung", tmp_path / "model.zip", tmp_path / "trapped.zip"
    trap, weights = Trap(sprung), saved(tmp_path).policy.state_dict()
    data = json.loads(zipfile.ZipFile(model).read("data"))

    def trapped(key):
        entry = {":serialized:": base64.b64encode(cloudpickle.dumps(trap)).decode()}
        return with_members(model, path, data=json.dumps(data | {key: entry}))

    assert "not run" in Imported(trapped("learning_rate"), VECTOR, TORQUE).notes[0]
    for key in ("policy_class", "policy_kwargs", "observation_space", "gamma"):
        with pytest.raises(pj.UsageError):
            Imported(trapped(key), VECTOR, TORQUE)
    with pytest.raises(pj.UsageError, match=r"a call of \w+\.exec in place of numbers"):
        Imported(
            with_members(model, path, policy_pth=torch_bytes(weights | {"log_std": trap})), VECTOR, TORQUE
        )
    (normalizer := tmp_path / "normalizer.pkl").write_bytes(pickle.dumps(trap))
    with pytest.raises(pj.UsageError, match=r"not a file from VecNormalize.save"):
        Imported(model, VECTOR, TORQUE, normalizer=normalizer)
    torch.save(torch.load(CHECKPOINT) | {"infos": trap}, path)
    Imported(path, Dict(policy=Box(-1, 1, (3,)), critic=Box(-1, 1, (4,))), TORQUE)
    assert not sprung.exists()
    pickle.loads(normalizer.read_bytes())
    assert sprung.exists()


@given(
    arrays(st.sampled_from(["<f4", ">f8", "u1", "i8", "?"]), array_shapes(min_dims=0, min_side=0)),
    st.integers(3, 5),
)
def test_numpys_arrays_are_read_as_they_were(array, protocol):
    for value in (array, array.T, array[()]):
        assert_array_equal(pickles.as_array(pickles.read_pickle(pickle.dumps(value, protocol))), value)


def test_torchs_views_are_read_as_they_were():
    whole = torch.arange(24.0).reshape(4, 6)
    views = [whole.T, whole[1:, ::2], whole[2, 3], whole.half(), torch.nn.Parameter(whole)]
    read = pickles.read_torch(zipfile.ZipFile(io.BytesIO(torch_bytes(views))))
    np.testing.assert_equal([pickles.as_array(x) for x in read], [x.detach().numpy() for x in views])


def test_a_damaged_file_gives_a_message_or_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr("ppo_jax.importers.models.placing.weights_for", lambda *_: None)
    obs, path = Dict(policy=Box(-1, 1, (3,)), critic=Box(-1, 1, (4,))), tmp_path / "damaged.pt"
    whole, archive, rng = CHECKPOINT.read_bytes(), zipfile.ZipFile(CHECKPOINT), np.random.default_rng(0)
    for text in (b"", b"text", whole[:9000], pickle.dumps({})):
        path.write_bytes(text)
        with pytest.raises(pj.UsageError, match="is damaged, or is not"):
            Imported(path, obs, TORQUE)
    refused, program = 0, archive.read(next(x for x in archive.namelist() if x.endswith("data.pkl")))
    for place in rng.integers(0, 2000, 60):
        changed = program[:place] + bytes([rng.integers(128)]) + program[place + 1 :]
        try:
            Imported(with_members(CHECKPOINT, path, data_pkl=changed), obs, TORQUE)
        except pj.UsageError:
            refused += 1
    assert refused > 30
