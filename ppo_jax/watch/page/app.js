// Asks the viewer for its state, and shows it. Whatever comes from the run is set as text, never as HTML.

import { drawActions, drawCurve, drawTraces, shown } from "./charts.js";

const STATUS = { running: "training", model: "model file", time_limit: "stopped for the time limit" };
const $ = (selector, within = document) => within.querySelector(selector);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const get = async (path) => (await fetch(path)).json();
const send = (controls) => fetch("api/control", { method: "POST", body: JSON.stringify(controls) });

let state = null;
let curve = { training: [], evaluation: [] };

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showChoices(select, choice, first) {
  const kept = state.kept.toReversed().map(({ step, score, best }) => [
    `${step.toLocaleString("en")}${score === null ? "" : ` (${shown(score)}${best ? ", best" : ""})`}`,
    `${step}`,
  ]);
  const options = [...first, ["latest", "latest"], ["best", "best"], ...kept];
  if (!options.some(([, value]) => value === `${choice}`)) options.push([`${choice} (pruned)`, `${choice}`]);
  const signature = JSON.stringify([options, choice]);
  if (select.dataset.signature === signature) return;
  select.dataset.signature = signature;
  select.replaceChildren(...options.map((option) => new Option(...option)));
  select.value = choice;
}

function showSeat(card, seat, scene = {}) {
  setText($(".step", card), state.keyboard ? "You play" : `Step ${seat.step.toLocaleString("en")}`);
  const where = `seed ${state.seed}, turn ${seat.episode_step}${seat.ended ? ", ended" : ""}`;
  setText($(".where", card), `${seat.pruned ? "pruned from the run; " : ""}${where}`);
  setText($(".return", card), shown(seat.episode_return));
  setText($(".last", card), shown(seat.last_return));
  setText($(".value", card), shown(seat.value));
  setText($(".note", card), scene.note ?? "");
  $(".note", card).hidden = !scene.note;
  $("img", card).hidden = !scene.picture;
  $(".traces", card).hidden = !scene.traces;
  if (scene.picture) $("img", card).src = scene.picture;
  if (scene.traces) drawTraces($(".traces", card), scene.traces, scene.trace_steps);
  $(".actions", card).hidden = Boolean(state.keyboard);
  if (seat.episode_step && !state.keyboard) drawActions($(".actions", card), seat);
}

function tell(message) {
  setText($("#message"), message);
  $("#message").hidden = !message;
}

function show(before) {
  document.title = `${state.name} – ppo_jax`;
  setText($("#name"), state.name);
  setText($("#env"), state.env ?? "");
  setText($("#status"), STATUS[state.status] ?? state.status);
  setText($("#pause"), state.paused ? "Play" : "Pause");
  for (const key of ["speed", "sample"]) if (state[key] !== before?.[key]) $(`#${key}`).value = state[key];
  showChoices($("#model"), state.models[0], []);
  showChoices($("#beside"), state.models[1] ?? "", [["nothing", ""]]);
  $("#behaviors").hidden = !(state.behaviors?.length > 1);
  if (state.behavior !== before?.behavior) {
    $("#behavior").replaceChildren(...(state.behaviors ?? []).map((name) => new Option(name)));
    $("#behavior").value = state.behavior;
  }
  for (const control of document.querySelectorAll(".models")) control.hidden = Boolean(state.keyboard);
  const waiting = state.seats.length ? "" : "Waiting for the first model. It comes with the first checkpoint.";
  const { help, saved } = state.keyboard ?? {};
  tell(state.error ?? (help ? `Keys: ${help}.\nA key starts an episode, and Restart drops it. Saved: ${saved}.` : waiting));

  const cards = $("#seats");
  while (cards.children.length > state.seats.length) cards.lastElementChild.remove();
  while (cards.children.length < state.seats.length) cards.append($("#seat").content.firstElementChild.cloneNode(true));
  state.seats.forEach((seat, i) => showSeat(cards.children[i], seat, state.scenes[i]));
  $("#learning").hidden = ["model", "recording"].includes(state.status);
  drawCurve($("#curve"), curve, state.seats.map((seat) => seat.step));
}

function chooseModels() {
  const values = [$("#model").value, $("#beside").value].filter(Boolean);
  send({ models: values.map((value) => (/^\d+$/.test(value) ? Number(value) : value)) });
}

$("#pause").onclick = () => send({ paused: !state.paused });
$("#advance").onclick = () => send({ paused: true, advance: true });
$("#restart").onclick = () => send({ restart: true });
$("#speed").onchange = (event) => send({ speed: Number(event.target.value) });
$("#sample").onchange = (event) => send({ sample: event.target.value === "true" });
$("#model").onchange = $("#beside").onchange = chooseModels;
$("#behavior").onchange = (event) => send({ behavior: event.target.value });

// While recording. Changes are sent one after another, or a release could overtake its press.
const down = new Set();
let sent = Promise.resolve();
function sendKeys() {
  const keys = [...down];
  sent = sent.then(() => send({ keys })).catch(() => {});
}
function played(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (!state?.keyboard?.keys.includes(key)) return false;
  event.preventDefault();
  if (event.type === "keydown") down.add(key);
  else down.delete(key);
  if (!event.repeat) sendKeys();
  return true;
}
addEventListener("keyup", played);
addEventListener("blur", () => down.size && (down.clear(), sendKeys()));
addEventListener("keydown", (event) => {
  if (played(event)) return;
  const button = { " ": "#pause", ArrowRight: "#advance" }[event.key];
  if (!button || event.target !== document.body) return;
  event.preventDefault();
  $(button).click();
});

for (let curveAt = -Infinity; ; ) {
  const began = performance.now();
  try {
    const before = state;
    state = await get("api/state?scenes");
    if (began - curveAt > 1000) [curve, curveAt] = [await get("api/curve"), began];
    show(before);
  } catch (error) {
    setText($("#status"), "disconnected");
    tell(`The viewer does not answer (${error.message}). This page goes on once it is back.`);
    await sleep(1000);
  }
  await sleep((state?.paused ? 100 : 33) - (performance.now() - began));
  await new Promise(requestAnimationFrame); // which a hidden tab never gets, so that the viewer rests
}
