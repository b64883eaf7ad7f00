"""A vector env of torch tensors, in the style of rsl_rl. A point is to reach the origin, and stay there."""

from typing import Any

import torch


class Reach:
    num_actions = 2  # clipped to ±1
    action_names = ("x velocity", "y velocity")
    max_episode_length = 50

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs = num_envs
        self.position = torch.zeros(num_envs, 2, device=device)
        self.steps = torch.zeros(num_envs, dtype=torch.long, device=device)

    def reset(self) -> None:
        self.position.uniform_(-1, 1)
        self.steps.zero_()

    def get_observations(self) -> dict[str, torch.Tensor]:
        """The policy has a noisy sensor, and the critic the truth."""
        return {"policy": self.position + 0.02 * torch.randn_like(self.position), "critic": self.position}

    def step(self, actions: torch.Tensor) -> tuple[Any, torch.Tensor, torch.Tensor, dict[str, Any]]:
        self.position += 0.1 * actions.clamp(-1, 1)
        self.steps += 1
        reward = 1 - self.position.norm(dim=1)
        timed_out = self.steps == self.max_episode_length
        self.position[timed_out] = torch.empty_like(self.position).uniform_(-1, 1)[timed_out]
        self.steps[timed_out] = 0
        return self.get_observations(), reward, timed_out, {"time_outs": timed_out}
