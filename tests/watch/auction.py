"""A turn-based env with what the classic games lack: three players, secrets and thousands of actions."""

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete
from pettingzoo import AECEnv

PRICES = 3000


class Auction(AECEnv):
    """Each bids an even price and a manner, once, and the highest price wins. The last agent bids first."""

    metadata = {"render_modes": ["rgb_array"]}
    possible_agents = ["bidder_0", "bidder_1", "bidder_2"]
    action_names = [*(f"<b>{price}</b>" for price in range(PRICES)), "quietly", "loudly"]
    shows_secrets = True

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return MultiDiscrete([PRICES, 2])

    def reset(self, seed=None, options=None):
        self.agents, self.bids, self.agent_selection = list(self.possible_agents), {}, "bidder_2"
        self.rewards, self.terminations, self.truncations = (dict.fromkeys(self.agents, 0) for _ in range(3))
        mask = np.append(np.arange(PRICES) % 2 == 0, [True, True])
        self.infos = {agent: {"action_mask": mask} for agent in self.agents}

    def observe(self, agent):
        return np.float32([0, 7 + self.agents.index(agent)])

    def step(self, action):
        self.bids[self.agent_selection] = action[0]
        self.agent_selection = self.agents[len(self.bids) - 1]
        if len(self.bids) == 3:
            self.rewards = {agent: int(bid == max(self.bids.values())) for agent, bid in self.bids.items()}
            self.terminations = dict.fromkeys(self.agents, True)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)
