"""Another trainer's model is called what it is, wherever it is given."""

import zipfile

import pytest

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.demos import files


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["data", "policy.pth", "_stable_baselines3_version"], "is a model of Stable-Baselines3"),
        (["model_1499/data.pkl", "model_1499/version"], "holds weights of PyTorch"),
    ],
)
def test_a_foreign_model_is_not_called_damaged(tmp_path, capsys, members, message):
    with zipfile.ZipFile(path := tmp_path / "model.zip", "w") as archive:
        for member in members:
            archive.writestr(member, b"\x80\xff")
    for read in (pj.load_policy, pj.load_jax_policy, files.read):
        with pytest.raises(pj.UsageError, match=message):
            read(str(path))
    assert main(["import-config", str(path)]) == 2 and message in capsys.readouterr().err


def test_another_kind_of_file_is_not_called_a_damaged_npz(tmp_path):
    (path := tmp_path / "demos.csv").write_text("obs,action\n0,1\n")
    with pytest.raises(pj.UsageError, match=r"demos.csv is not an .npz file"):
        files.read(str(path))
