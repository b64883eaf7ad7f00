"""This module holds a whole network of one's own: residual blocks below a policy head and a value head.

python -m ppo_jax.train pendulum network.module=examples/residual.py:Residual
"""

import flax.linen as nn
import jax


class Residual(nn.Module):
    """Residual is an actor and a critic for a vector observation, each with its own blocks."""

    width: int = 64
    blocks: int = 1

    @nn.compact
    def __call__(self, obs: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        def body() -> jax.Array:
            x = nn.Dense(self.width)(obs.reshape(obs.shape[0], -1))
            for _ in range(self.blocks):
                x += nn.Dense(self.width)(nn.relu(nn.Dense(self.width)(nn.LayerNorm()(x))))
            return nn.LayerNorm()(x)

        # Small first weights make the first policy the same in every state.
        policy = nn.Dense(size, kernel_init=nn.initializers.orthogonal(0.01))(body())
        return policy, nn.Dense(1)(body())[:, 0]
