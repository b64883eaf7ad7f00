"""A second stand-in for a Unity build, with groups. It takes the options of `bench.unity_game`.

Each three agents are a group in a corridor, with a dragon at the left end and a gate at the right. The gate
opens when one of them has fought the dragon, which costs that one 0.2 and ends its episode. Whoever then
reaches the gate in time earns 1 for the group. The members decide at different ticks. A model's score is the
share of escapes.
"""

import argparse
import dataclasses

from bench import unity_game
from bench.unity_game import TIME_LIMIT, Agent, Game
from bench.unity_sensors import Picture, Vector

MEMBERS, PRICE_OF_A_FIGHT, SPEED = 3, 0.2, 0.1


@dataclasses.dataclass
class Corridor:
    members: list[Agent]
    age: int = 0

    @property
    def is_open(self) -> bool:
        return len(self.members) < MEMBERS


class Dungeon(Game):
    def __init__(self, options: argparse.Namespace) -> None:
        self.corridors: dict[int, Corridor] = {}  # by group
        super().__init__(options)

    def reset(self) -> None:
        super().reset()
        self.agents = []
        for group in range(1, 1 + self.options.agents // MEMBERS):
            self.begin_group(group)

    def begin_group(self, group: int) -> None:
        ids = range(self.next_id, self.next_id + MEMBERS)
        members = [
            Agent(x, "Prisoner", 0, 2 + x % 2, self.random.uniform(-0.7, 0.7), group=group) for x in ids
        ]
        for member in members:
            member.key = 1  # the choices have no effect here, and the first is forbidden
        self.corridors[group] = Corridor(members)
        self.agents += members
        self.next_id += MEMBERS

    def sensors(self, agent: Agent) -> list[Picture | Vector]:
        """It sees its place, whether the gate is open, and its lead on the way to the dragon."""
        corridor = self.corridors[agent.group]
        lead = min((other.x for other in corridor.members if other is not agent), default=0) - agent.x
        return [Vector("VectorSensor", [3], [agent.x, corridor.is_open, lead])]

    def tick(self) -> None:
        for agent in self.agents:
            agent.age += 1
            agent.x = max(-1, min(1, agent.x + SPEED * agent.move))
        for group, corridor in list(self.corridors.items()):
            corridor.age += 1
            is_out = corridor.is_open and any(agent.x == 1 for agent in corridor.members)
            if is_out or corridor.age >= TIME_LIMIT:
                for agent in list(corridor.members):
                    agent.group_reward += is_out
                    self.leave(agent)
                self.returns.append(is_out)
                self.begin_group(group)
            elif not corridor.is_open:
                for agent in [agent for agent in corridor.members if agent.x == -1][:1]:
                    agent.reward -= PRICE_OF_A_FIGHT
                    self.leave(agent)
                    corridor.members.remove(agent)

    def leave(self, agent: Agent) -> None:
        self.entry(agent, done=True)
        self.done_ids.append(agent.id)
        self.agents.remove(agent)


if __name__ == "__main__":
    unity_game.main(Dungeon)
