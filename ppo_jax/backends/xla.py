"""The backend that serves any network on any device, with XLA and autodiff."""

import jax

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.losses import GradFn
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.backends.convolutions import with_channels_last
from ppo_jax.policy.policy import Params
from ppo_jax.policy.preprocessing import Features


class XlaBackend(Backend):
    """Leaves all of `Backend` to XLA. It is the reference for the start-up check of the other backends."""

    name = "xla"

    def head(self, params: Params, features: Features, memory: jax.Array) -> jax.Array:
        """Returns the actor's outputs alone, which a backend may give without tracing the whole network."""
        return self.forward(params, features, memory).head

    def grad_fn(self, batch: TrainBatch, hp: Hyperparams) -> GradFn:
        grad = super().grad_fn(batch, hp)
        may_convolve_on_cpu = batch.features.separate and jax.default_backend() == "cpu"
        return with_channels_last(grad) if may_convolve_on_cpu else grad
