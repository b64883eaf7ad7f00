// A card's list of agents. It marks the one whose numbers are shown, and chooses another as radio buttons do.

import { $, count, setText, showEach } from "./charts.js";

const STATES = { acts: "in play", waits: "waits for its turn", absent: "not in play" };

// `chosen` is the user's choice, or null while the viewer follows whichever agent is in play.
export function showAgents(list, { agents, shown }, chosen, cardNumber) {
  list.hidden = agents.reduce((sum, group) => sum + group.count, 0) < 2;
  if (list.hidden) return;
  const name = `agent-${cardNumber}`;
  const isListed = agents.some(({ behavior, states }) => behavior === chosen?.behavior && chosen.slot < states.length);
  Object.assign($(".follow input", list), { name, checked: !isListed });
  showEach($(".groups", list), "#agent-group", agents, (row, { behavior, count: total, states }) => {
    setText($(".behavior", row), behavior);
    setText($(".more", row), total > states.length ? `and ${count(total - states.length)} more` : "");
    showEach($(".members", row), "#agent", states, (pill, state, slot) => {
      const is = (agent) => agent?.behavior === behavior && agent.slot === slot;
      const [input, title] = [$("input", pill), `${behavior} ${slot + 1}, ${STATES[state]}`];
      const className = `agent ${state}${is(shown) ? " shown" : ""}`;
      if (pill.className !== className) pill.className = className;
      if (input.checked !== is(chosen)) input.checked = is(chosen);
      if (pill.title === title) return;
      pill.title = title;
      Object.assign(input, { name, ariaLabel: title, value: JSON.stringify({ behavior, slot }) });
      setText($("span", pill), `${slot + 1}`);
    });
  });
}

// Says whose action the bars show, or why there are none.
export function agentLine({ agent, shown, ended }, hasNumbers) {
  if (!agent || ended) return "";
  if (shown.state === "absent") return `${agent} is not in play`;
  if (!shown.has_model) return `${agent} plays at random`;
  if (!hasNumbers) return `${agent} waits for its turn`;
  return `The ${shown.state === "waits" ? "last " : ""}action of ${agent}`;
}
