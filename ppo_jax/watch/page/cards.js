// A card shows one model playing: which model it is, its picture, its numbers and its distribution over actions.

import { $, count, drawTraces, setText, shown } from "./charts.js";

const MOST_CHOICES = 24; // of one branch; beyond that only the likeliest are shown

const minus = (text) => text.replace(/^-(?=\d)/, "−");
const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;

// Gives `parent` a copy of a template for each item, and shows the item in it.
export function showEach(parent, template, items, showItem) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append($(template).content.firstElementChild.cloneNode(true));
  items.forEach((item, i) => showItem(parent.children[i], item, i));
}

function showText(element, text) {
  setText(element, text ?? "");
  element.hidden = !text;
}

function showBranch(row, { probs, names, chosen }) {
  const choices = probs.map((prob, i) => ({ prob, i }));
  const likeliest = new Set(choices.toSorted((a, b) => b.prob - a.prob).slice(0, MOST_CHOICES));
  const listed = choices.filter((choice) => likeliest.has(choice) || choice.i === chosen);
  showEach(row, "#choice", listed, (cell, { prob, i }) => {
    cell.classList.toggle("chosen", i === chosen);
    $(".fill", cell).style.height = percent(prob);
    setText($(".name", cell), minus(names[i]));
    setText($(".share", cell), `${Math.round(100 * prob)}%`);
  });
}

function showContinuous(row, { name, taken, low, high, mean, std }) {
  const reach = Math.abs(mean) + 3 * std;
  const [left, right] = [low ?? -reach, high ?? reach];
  const place = (value) => (value - left) / (right - left);
  const decimals = Math.max(2 - Math.floor(Math.log10(Math.max(Math.abs(left), Math.abs(right), 1e-4))), 0);
  setText($(".name", row), name);
  setText($(".low", row), low === null ? "−∞" : shown(low));
  setText($(".high", row), high === null ? "∞" : shown(high));
  setText($(".taken", row), taken === null ? "–" : minus(taken.toFixed(decimals)));
  Object.assign($(".spread", row).style, { left: percent(place(mean - std)), right: percent(1 - place(mean + std)) });
  $(".pointer", row).style.left = percent(place(taken));
}

export function showCard(card, state, seat, scene = {}) {
  const whose = state.behaviors?.length > 1 ? `${state.behavior}'s ` : "";
  const score = (seat.score ?? null) !== null && `${whose}${state.score} ${shown(seat.score)} in evaluation`;
  const marks = [seat.latest && "latest", seat.best && "best", seat.pruned && "pruned from the run", score];
  const sides = seat.side && `; the ${seat.side} side, against ${seat.opponent}`;
  setText($(".step", card), state.keyboard ? "You play" : `Step ${count(seat.step)}`);
  showText($(".which", card), marks.filter(Boolean).join(", "));
  setText($(".where", card), `Seed ${state.seed}, turn ${seat.episode_step}${seat.ended ? ", ended" : ""}${sides ?? ""}`);

  showText($(".note", card), [state.is_game && "The game draws itself, in its own window.", scene.note].filter(Boolean).join(" "));
  $("img", card).hidden = !scene.picture;
  $(".traces", card).hidden = !scene.traces;
  if (scene.picture) $("img", card).src = scene.picture;
  if (scene.traces) drawTraces($(".traces", card), scene.traces, scene.trace_steps);

  setText($(".return", card), shown(seat.episode_return));
  setText($(".last", card), shown(seat.last_return));
  showText($(".last-by", card), ![null, seat.step].includes(seat.last_step) && `by step ${count(seat.last_step)}` || "");
  setText($(".value", card), shown(seat.value));
  $(".value", card).parentElement.hidden = Boolean(state.keyboard);
  const { episodes, higher, mean_return } = seat.tally ?? {};
  const tally = episodes ? `Higher in ${higher} of ${episodes} episodes, with a mean return of ${shown(mean_return)}.` : "No episode has ended in both cards yet.";
  showText($(".tally", card), seat.tally && tally);

  // An ended episode has no action. Its rows keep their room, so that the page does not jump.
  const isActing = seat.branches.length + seat.continuous.length > 0;
  $(".actions", card).style.visibility = isActing ? "visible" : "hidden";
  if (!isActing) return;
  showEach($(".branches", card), "#branch", seat.branches, showBranch);
  showEach($(".continuous", card), "#slider", seat.continuous, showContinuous);
}
