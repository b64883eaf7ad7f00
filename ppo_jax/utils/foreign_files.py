"""Tells what another trainer's model file is, so that it is not called damaged. Nothing in it is unpacked."""

import io
import zipfile
from pathlib import Path

from ppo_jax.errors import UsageError


def refuse_foreign_model(source: Path | bytes, name: object) -> None:
    """Raises UsageError for a model that Stable-Baselines3 or PyTorch saved."""
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            members = archive.namelist()
    except Exception:  # it is no whole zip, whatever zipfile calls that, and the caller will say what it is
        return
    if "policy.pth" in members:
        raise UsageError(
            f"{name} is a model of Stable-Baselines3, and not one of ours. Make a run of it first, with "
            "`ppo-jax import-model`."
        )
    if any(member.endswith("/data.pkl") for member in members):
        raise UsageError(
            f"{name} holds weights of PyTorch. If they are rsl_rl's, make a run of them first, with "
            "`ppo-jax import-model`."
        )
