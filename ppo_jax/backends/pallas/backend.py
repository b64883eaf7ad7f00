"""The kernels as a `Backend`."""

import jax

from ppo_jax.algo.backend import Backend, GradFn
from ppo_jax.algo.hyper import Coefficients
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Minibatch, Samples
from ppo_jax.backends.mlp import describe
from ppo_jax.backends.pallas.eligibility import require_within_limits
from ppo_jax.backends.pallas.forward import forward
from ppo_jax.backends.pallas.gradient import Gradient, tabulate
from ppo_jax.backends.pallas.layout import Layout
from ppo_jax.backends.pallas.loss import Scalars
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.policy.features import Features
from ppo_jax.policy.networks import Outputs
from ppo_jax.policy.policy import Params, Policy


class FusedBackend(Backend):
    """Takes the same parameters as XLA does. Raises `Unusable` for a policy that is not a plain MLP.

    Args:
        tuning: By default, one that fits the network.
        interpret: Runs the kernels' code as ordinary JAX operations, on any device.
    """

    name = "fused"

    def __init__(self, policy: Policy, tuning: Tuning | None = None, interpret: bool = False) -> None:
        super().__init__(policy)
        self.mlp = require_within_limits(describe(policy))
        self.tuning = tuning or Tuning.of(self.mlp)
        self.interpret = interpret
        self._layout = Layout(self.mlp, self.tuning.chunk)

    def _run(self, params: Params, body: str, features: Features, column: int | None) -> jax.Array:
        packed = self._layout.pack(params, body)
        return forward(self._layout, self.tuning, self.interpret, packed, features.vector, column)

    def forward(self, params: Params, features: Features, memory: jax.Array) -> Outputs:
        head = self._run(params, self.mlp.bodies[0], features, None)[:, : self.mlp.head]
        # XLA drops its own networks here, as acting reads none of their outputs.
        return super().forward(params, features, memory)._replace(head=head)

    def values(self, params: Params, features: Features, memory: jax.Array, rows: int) -> jax.Array:
        """In one piece, since no hidden layer is stored."""
        return self._run(params, self.mlp.bodies[-1], features, self.mlp.value_column)

    def grad_fn(self, samples: Samples, c: Coefficients) -> GradFn:
        table, block = tabulate(self._layout, samples), samples.log_prob.shape[2]

        def grad(params: Params, minibatch: Minibatch) -> tuple[Params, LossStats]:
            gradient = Gradient(self._layout, self.tuning, self.interpret, len(minibatch.tiles), block)
            mean, factor = minibatch.advantage_mean, minibatch.advantage_factor
            scalars = Scalars(c.clip, c.entropy_coef, c.value_coef, mean, factor)
            return gradient(params, scalars, table, minibatch.tiles)

        return grad
