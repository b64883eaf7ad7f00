"""Finding the flax module that `network.encoder` names, and checking that it can serve."""

import dataclasses
import functools
import operator
import re
from pathlib import Path
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from ppo_jax import user_code
from ppo_jax.config.network import NetworkConfig
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.encoders import MakeEncoder

_STATELESS = "An encoder holds only parameters and draws nothing: use LayerNorm or GroupNorm, and no Dropout."


def load_encoder(config: NetworkConfig, examples: list[Any]) -> MakeEncoder:
    """What makes the encoder. It is tried on `examples`, the shapes of the batches that it will get."""
    assert config.encoder is not None
    module = _find(config.encoder)
    known = [field.name for field in dataclasses.fields(module) if field.name not in ("name", "parent")]
    for name in config.encoder_kwargs:
        if name not in known:
            way_out = suggest(name, known) if known else "It takes none."
            raise UsageError(f"network.encoder_kwargs.{name} is not a field of {module.__name__}. {way_out}")
    make = functools.partial(module, **config.encoder_kwargs)
    for obs in examples:
        _try(make, module.__name__, obs)
    return make


def _find(id: str) -> type[nn.Module]:
    place, _, name = id.rpartition(":")
    if place.endswith(".py"):
        path = Path(place).expanduser()
        if not path.is_file():
            raise UsageError(f"network.encoder: there is no file {path.absolute()}. Check the path.")
        source = user_code.import_file(path)
    elif re.fullmatch(r"\w+(\.\w+)*", place):
        source = user_code.import_module(place)
    else:
        raise UsageError(f"network.encoder={id!r} must be path/file.py:Name or pkg.mod:Name.")
    try:
        found = operator.attrgetter(name)(source)
    except AttributeError:
        modules = [key for key, value in vars(source).items() if _is_module(value)]
        raise UsageError(f"network.encoder: {place} has no {name!r}. {suggest(name, modules)}") from None
    if not _is_module(found):
        raise UsageError(f"network.encoder: {name} in {place} must be a subclass of flax.linen.Module.")
    return found


def _is_module(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _try(make: MakeEncoder, name: str, obs: Any) -> None:
    def run(obs: Any) -> Any:
        variables = make().init(jax.random.key(0), obs)
        other = sorted(set(variables) - {"params"})
        if other:
            raise UsageError(f"The encoder {name} keeps {other[0]}. {_STATELESS}")
        return make().apply(variables, obs)

    try:
        output = jax.eval_shape(run, obs)
    except UsageError:
        raise
    except flax.errors.InvalidRngError as error:
        raise UsageError(f"The encoder {name} draws random numbers. {_STATELESS}") from error
    except Exception as error:
        given = jax.tree.map(lambda x: ["batch", *x.shape[1:]], obs)
        raise UsageError(
            f"{user_code.explain(f'The encoder {name}', error)}. It was given {given}."
        ) from error
    batch, shape = jax.tree.leaves(obs)[0].shape[0], getattr(output, "shape", None)
    if (
        shape is None
        or len(shape) != 2
        or shape[0] != batch
        or not jnp.issubdtype(output.dtype, jnp.floating)
    ):
        found = f"a {type(output).__name__}" if shape is None else f"{output.dtype}{list(shape)}"
        raise UsageError(
            f"The encoder {name} must return floats [batch, width], but for {batch} rows it gave {found}."
        )
