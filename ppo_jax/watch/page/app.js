// Asks the viewer for its state, and shows it. The viewer owns that state: the page only renders it, and posts wishes.
// Whatever comes from the run is set as text, never as HTML.

import { showCard } from "./cards.js";
import { $, count, drawCurve, setText, showEach } from "./charts.js";
import { connectControls, fetchState, request, showControls, withWishes } from "./controls.js";

const STATUS = { running: "training", model: "model file", time_limit: "stopped for the time limit" };
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

let state = null;
let curve = { training: [], evaluation: [], metrics: [] };
let stepAt = null; // from a place on the curve's canvas to a step

function tell(message) {
  setText($("#message"), message);
  $("#message").hidden = !message;
}

function messages() {
  if (state.keyboard) {
    const { help, saved } = state.keyboard;
    return [`Keys: ${help}.`, `A key starts an episode, and Restart drops it. Saved: ${saved}.`];
  }
  const aboutRun = {
    killed: "The trainer was killed. Rerun its command, and it continues from the last checkpoint.",
    deleted: "The run was deleted or moved. The page follows any run that appears in its folder.",
    failed: `Training failed: ${state.failure}`,
    unreadable: state.failure,
  }[state.status];
  const isWaiting = !(aboutRun || state.error || state.seats.length);
  return [aboutRun, state.error, state.notice, isWaiting && "Waiting for the first model."];
}

function show() {
  document.title = `${state.name} – ppo_jax`;
  document.body.classList.remove("disconnected");
  setText($("#name"), state.name);
  setText($("#env"), state.env ?? "");
  setText($("#status"), STATUS[state.status] ?? state.status);
  tell(messages().filter(Boolean).join("\n"));
  showControls(state, curve);

  showEach($("#seats"), "#seat", state.seats, (card, seat, i) => showCard(card, { ...state, agent: withWishes(state).agent }, seat, state.scenes[i], i));

  $("#learning").hidden = !state.run_id;
  setText($("#whose"), state.behaviors?.length > 1 ? `of ${state.behavior}` : "");
  const steps = (models) => models.map((model) => model.step);
  const lessons = (curve.lessons ?? []).map(([step, number]) => ({ step, number, name: state.lessons?.[number] }));
  const listed = lessons.map(({ step, number, name }, i) => `${number}${name ? ` (${name})` : ""} from step ${count(i ? step : 0)}`);
  setText($("#lessons"), `Lessons: ${listed.join("; ")}. Evaluations and the cards use no lesson.`);
  $("#lessons").hidden = !lessons.length;
  if (state.run_id) stepAt = drawCurve($("#curve"), curve, steps(state.kept), steps(state.seats), lessons);
}

// A hidden tab asks for nothing, and its timers may stop. An open request tells the viewer that the page is still there.
async function stayPresent() {
  for (;;) await fetch("api/presence").catch(() => {}).then(() => sleep(1000));
}

// One tab does that for all, since a browser has only a few connections to a server.
navigator.locks?.request("presence", stayPresent);

connectControls(() => state, (x) => stepAt?.(x));

for (let curveAt = -Infinity, curveOf = ""; ; ) {
  const began = performance.now();
  let answer = null;
  try {
    answer = await fetchState();
    const wanted = JSON.stringify([answer.run_id, answer.behavior, answer.metric]);
    if (began - curveAt > 1000 || wanted !== curveOf) {
      [curve, curveAt, curveOf] = [await (await request("api/curve")).json(), began, wanted];
    }
  } catch {
    answer = null;
    document.body.classList.add("disconnected");
    setText($("#status"), "disconnected");
    tell("The viewer does not answer. This page goes on once it is back.");
    await sleep(1000);
  }
  if (answer) {
    state = answer;
    show();
  }
  await sleep((state?.paused && !state.side ? 100 : 33) - (performance.now() - began));
  await new Promise(requestAnimationFrame); // which a hidden tab never gets, so that the viewer rests
}
