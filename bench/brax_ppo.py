"""Times Brax's own PPO on a Playground task, for `bench.playground`. It runs in a venv without ppo_jax.

It prints, as JSON, the seconds from the call of `train` to the end of each iteration.
"""

import functools
import json
import sys
import time

from brax.training.agents.ppo import networks, train
from mujoco_playground import registry, wrapper


def main() -> None:
    task, settings, iterations = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    env = registry.load(task, config_overrides={"impl": "jax"})
    network_factory = functools.partial(networks.make_ppo_networks, **settings.pop("network_factory", {}))
    seconds, began = [], time.perf_counter()
    train.train(
        env,
        # Each of Brax's epochs is then one iteration, with no evaluation or reset after it.
        **settings | {"num_evals": iterations + 1, "num_resets_per_eval": 0, "run_evals": False},
        network_factory=network_factory,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        randomization_fn=registry.get_domain_randomizer(task),
        policy_params_fn=lambda step, *_: seconds.append(time.perf_counter() - began) if step else None,
    )
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
