"""How the networks and their gradient are computed: the seam where fused kernels enter."""

from collections.abc import Callable

import jax

from ppo_jax.algo.convolutions import with_channels_last
from ppo_jax.algo.hyper import Coefficients
from ppo_jax.algo.losses import LossStats, ppo_loss
from ppo_jax.algo.minibatches import Minibatch, Samples, as_rows, gather
from ppo_jax.policy.features import Features
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.policy import Params, Policy

GradFn = Callable[[Params, Minibatch], tuple[Params, LossStats]]


class Backend:
    """Plain XLA and autodiff, for any network on any device."""

    name = "xla"

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def forward(self, params: Params, features: Features, memory: jax.Array) -> Outputs:
        """One step of a batch, for acting. Its `value` goes unused."""
        return self.policy.forward(params, features, memory)

    def values(self, params: Params, features: Features, memory: jax.Array, rows: int) -> jax.Array:
        """The critic alone over a whole rollout, in pieces of `rows` that bound the memory it takes."""

        def piece(inputs: tuple[Features, jax.Array]) -> jax.Array:
            return self.policy.forward(params, *inputs).value

        total = len(memory)
        if total <= rows or total % rows:
            return piece((features, memory))
        pieces = jax.tree.map(lambda x: x.reshape(total // rows, rows, *x.shape[1:]), (features, memory))
        return jax.lax.map(piece, pieces).reshape(total)

    def grad_fn(self, samples: Samples, c: Coefficients) -> GradFn:
        """The loss's gradient on minibatches of tiled `samples`. Made once per iteration."""
        samples = samples._replace(memory=samples.memory[:, :1])  # a sequence needs only its first

        def loss(params: Params, minibatch: Minibatch) -> tuple[jax.Array, LossStats]:
            batch = gather(samples, minibatch.tiles)
            rows = jax.tree.map(as_rows, batch)
            outputs = self.policy.forward(params, rows.features, batch.memory[0], batch.ended)
            distribution = self.policy.distribution(outputs, rows.mask)
            log_ratio = distribution.log_prob(rows.action) - rows.log_prob
            advantage = (rows.advantage - minibatch.advantage_mean) * minibatch.advantage_factor
            weight = None if rows.active is None else rows.active * minibatch.active_factor
            return ppo_loss(
                log_ratio, advantage, distribution.entropy(), outputs.value - rows.target, c, weight
            )

        grad = jax.grad(loss, has_aux=True)
        return with_channels_last(grad) if samples.features.apart and jax.default_backend() == "cpu" else grad
