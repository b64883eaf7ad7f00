// The buttons, menus and keys. They show and build on the viewer's state with the user's wishes that it has yet to take,
// so that a quick second choice does not undo the first.

import { $, count, setText, shown } from "./charts.js";
import { connectMoves } from "./moves.js";

const TIMEOUT_MS = 3000;

export const request = (path, options) => fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });

let wishes = {};
let [sent, answered] = [0, 0];

// Wishes are sent one after another, or a key's release could overtake its press. The page's loop reports a failure.
let sending = Promise.resolve();
function send(controls) {
  Object.assign(wishes, controls);
  sent += 1;
  sending = sending.then(() => request("api/control", { method: "POST", body: JSON.stringify(controls) }));
  sending = sending.catch(() => (wishes = {})).then(() => (answered += 1));
}

export const withWishes = (state) => ({ ...state, ...wishes });

// Fetches the state, and forgets the wishes if it shows them all.
export async function fetchState() {
  const answeredBefore = answered;
  const state = await (await request("api/state?scenes")).json();
  if (sent === answeredBefore && state.controls_taken === state.controls_posted) wishes = {};
  return state;
}

const isOpen = (menu) => (CSS.supports("selector(:open)") ? menu.matches(":open") : menu === document.activeElement);

// Options are pairs of a label and a value. A menu with one real choice is hidden.
function showMenu(menu, value, options, hasChoice = options.length > 1) {
  if (isOpen(menu)) return;
  menu.closest("label").hidden = !hasChoice;
  const all = options.some(([, x]) => `${x}` === `${value}`) ? options : [...options, [`${value}`, value]];
  const signature = JSON.stringify(all);
  if (menu.dataset.signature !== signature) menu.replaceChildren(...all.map((option) => new Option(...option)));
  menu.dataset.signature = signature;
  menu.value = value;
}

function modelOptions({ kept, score, behavior, behaviors }, choice) {
  const whose = behaviors?.length > 1 ? `${behavior}'s ` : "";
  const options = kept.toReversed().map((model) => {
    const facts = [model.score !== null && `${whose}${score} ${shown(model.score)}`, model.best && "best"].filter(Boolean);
    return [count(model.step) + (facts.length ? ` (${facts.join(", ")})` : ""), model.step];
  });
  if (typeof choice === "number" && !kept.some(({ step }) => step === choice)) options.push([`${count(choice)} (pruned)`, choice]);
  return [["latest", "latest"], ...(kept.some((model) => model.best) ? [["best", "best"]] : []), ...options];
}

export function showControls(viewerState, curve) {
  const state = withWishes(viewerState);
  const isDuel = Boolean(state.side);
  const plain = (values) => values.map((value) => [value, value]);
  const [first, second = ""] = state.models;
  const hasModels = state.kept.length > 1 || state.models.length > 1;
  setText($("#pause"), state.paused ? "Play" : "Pause");
  setText($("#restart"), isDuel ? "New game" : "Restart");
  $("#pause").hidden = isDuel;
  $("#advance").hidden = isDuel || Boolean(state.keyboard);
  showMenu($("#side"), state.side ?? "", [["no side", ""], ...plain(state.sides ?? [])]);
  showMenu($("#speed"), state.speed, [0.1, 0.25, 0.5, 1, 2, 4, 16].map((x) => [`${x}×`, x]), !state.is_game && !isDuel);
  showMenu($("#sample"), state.sample ?? "", [["as scored", ""], ["most likely", false], ["sampled", true]], !state.keyboard);
  showMenu($("#model"), first, modelOptions(viewerState, first), hasModels);
  showMenu($("#beside"), second, [["nothing", ""], ...modelOptions(viewerState, second)], hasModels && !isDuel);
  showMenu($("#behavior"), state.behavior ?? "", plain(state.behaviors ?? []), state.behaviors?.length > 1 && !isDuel);
  showMenu($("#metric"), state.metric, plain(curve.metrics), true);
}

export function connectControls(viewerState, stepAt) {
  const currentState = () => ({ models: ["latest"], kept: [], ...viewerState(), ...wishes });
  function chooseModel(position, choice) {
    const models = [...currentState().models];
    models[position] = /^\d+$/.test(choice) ? Number(choice) : choice;
    return { models: models.filter((model) => model !== "") };
  }
  const menus = {
    speed: (value) => ({ speed: Number(value) }),
    sample: (value) => ({ sample: value === "" ? null : value === "true" }),
    model: (value) => chooseModel(0, value),
    beside: (value) => chooseModel(1, value),
    behavior: (behavior) => ({ behavior }),
    side: (side) => ({ side: side || null }),
    metric: (metric) => ({ metric }),
  };
  for (const [id, wish] of Object.entries(menus)) {
    $(`#${id}`).onchange = ({ target }) => {
      send(wish(target.value));
      if (!isTabbing) target.blur();
    };
  }
  $("#seats").onchange = ({ target }) => target.matches(".agent input") && send({ agent: JSON.parse(target.value) });
  connectMoves(send);
  const shortcuts = {
    " ": () => send({ paused: !currentState().paused }),
    ArrowRight: () => send({ paused: true, advance: true }),
  };
  $("#pause").onclick = shortcuts[" "];
  $("#advance").onclick = shortcuts.ArrowRight;
  $("#restart").onclick = () => send({ restart: true });
  $("#curve").onclick = ({ offsetX, shiftKey }) => {
    const distance = ({ step }) => Math.abs(step - stepAt(offsetX));
    const [nearest] = currentState().kept.toSorted((a, b) => distance(a) - distance(b));
    if (nearest) send(chooseModel(shiftKey && !currentState().side ? 1 : 0, nearest.step));
  };

  // While recording, the game's keys come first.
  const down = new Set();
  function played(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (!currentState().keyboard?.keys.includes(key)) return false;
    event.preventDefault();
    if (event.type === "keydown") down.add(key);
    else down.delete(key);
    if (!event.repeat) send({ keys: [...down] });
    return true;
  }
  addEventListener("keyup", played);
  addEventListener("blur", () => down.size && (down.clear(), send({ keys: [] })));

  // A control that was reached by Tab keeps the keys that it uses: a menu or an agent both, and a button the space bar. One
  // that was clicked does not. A person who plays against a model has no shortcuts but those of the moves.
  let isTabbing = false;
  addEventListener("pointerdown", () => (isTabbing = false));
  addEventListener("keydown", (event) => {
    isTabbing ||= event.key === "Tab";
    const isForControl = isTabbing && event.target.matches(event.key === " " ? "select, input, button" : "select, input");
    if (currentState().side || event.target.matches(".search")) return;
    if (played(event) || !shortcuts[event.key] || isForControl || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    if (!isTabbing) document.activeElement?.blur();
    shortcuts[event.key]();
  });
}
