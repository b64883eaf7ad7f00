// A card shows one model playing: which model it is, its picture, its numbers and its distribution over actions.

import { agentLine, showAgents } from "./agents.js";
import { $, count, drawTraces, setText, showEach, shown } from "./charts.js";
import { showMoves } from "./moves.js";

const MOST_CHOICES = 24; // of one branch; beyond that only the likeliest are shown

const minus = (text) => text.replace(/^-(?=\d)/, "−");
const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;

function showText(element, text) {
  setText(element, text ?? "");
  element.hidden = !text;
}

function showBranch(branch, { key, probs, names, chosen }) {
  showText($(".key", branch), key);
  const choices = probs.map((prob, i) => ({ prob, i }));
  const likeliest = new Set(choices.toSorted((a, b) => b.prob - a.prob).slice(0, MOST_CHOICES));
  const listed = choices.filter((choice) => likeliest.has(choice) || choice.i === chosen);
  showEach($(".branch", branch), "#choice", listed, (cell, { prob, i }) => {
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

// Says who played an episode, unless the card's model did so alone.
function playedBy(first, last, shownStep) {
  if (first !== last) return `by steps ${count(first)} to ${count(last)}`;
  return last !== shownStep && `by step ${count(last)}`;
}

function tallyText({ episodes, higher, tied, mean_return }) {
  if (!episodes) return "These two models have not both ended an episode yet.";
  return `Higher in ${higher} of ${episodes} episodes${tied ? ` and tied in ${tied}` : ""}, with a mean return of ${shown(mean_return)}.`;
}

function evidence(test) {
  if (!test) return "in evaluation";
  const interval = test.interval ? `(${test.interval.map((x) => shown(x)).join(" to ")}) ` : "";
  return `${interval}in ${count(test.episodes)} test episode${test.episodes === 1 ? "" : "s"}`;
}

function showScene(card, state, scene) {
  showText($(".note", card), [state.is_game && "The game draws itself, in its own window.", scene.note].filter(Boolean).join(" "));
  $(".board", card).hidden = !scene.picture;
  $(".traces", card).hidden = !scene.traces;
  if (scene.picture && $("img", card).src !== scene.picture) $("img", card).src = scene.picture;
  if (scene.traces) drawTraces($(".traces", card), scene.traces, scene.trace_steps);
  showEach($(".observation", card), "#block", scene.observation ?? [], (block, { name, text }) => {
    setText($(".key", block), name);
    setText($("pre", block), text);
  });
}

const OUTCOMES = { won: "You won.", drawn: "A draw.", lost: "You lost." };
const record = ({ won, drawn, lost }) => `${won} won, ${drawn} drawn, ${lost} lost`;

// The card of a person who plays against the model.
function showDuel(card, { play, moves, ended }) {
  const atRandom = play.at_random.map((name) => `${name} plays at random`);
  setText($(".where", card), [play.agent && `You are ${play.agent}`, ...atRandom].filter(Boolean).join("; "));
  const result = OUTCOMES[play.outcome] ?? "The game ended before your turn.";
  const earned = play.return !== null && (ended || play.return !== 0) && `Your return is ${shown(play.return)}.`;
  const turn = ended ? result : moves.position ? "Your move." : "The model moves.";
  setText($(".turn", card), [turn, earned].filter(Boolean).join(" "));
  setText($(".recent", card), [...play.recent.map(({ agent, name }) => `${agent ?? "you"}: ${name}`), play.refusal].filter(Boolean).join(" · "));
  const [own, all] = [record(play.tally), record(play.tally_of_all)];
  showText($(".tally", card), `Your games against this model: ${own}.${all === own ? "" : ` Against all: ${all}.`}`);
}

export function showCard(card, state, seat, scene = {}, cardNumber = 0) {
  const whose = state.behaviors?.length > 1 ? `${state.behavior}'s ` : "";
  const score = (seat.score ?? null) !== null && `${whose}${state.score} ${shown(seat.score)} ${evidence(seat.test)}`;
  const marks = [seat.latest && "latest", seat.best && "best", seat.pruned && "pruned from the run", score];
  setText($(".step", card), state.keyboard ? "You play" : `${seat.play ? "You against step" : "Step"} ${count(seat.step)}`);
  showText($(".which", card), marks.filter(Boolean).join(", "));
  card.classList.toggle("duel", Boolean(seat.play));
  card.classList.toggle("has-moves", Boolean(seat.moves));
  showScene(card, state, scene);
  const lastOfOthers = seat.play?.recent.filter(({ agent }) => agent).slice(-1) ?? [];
  showMoves(card, seat.moves, Boolean(scene.picture && scene.is_rendered), lastOfOthers, !state.keyboard);
  if (seat.play) return showDuel(card, seat);

  const sides = seat.side && `the ${seat.side} side, against ${seat.opponent}`;
  const others = Object.entries(seat.others).map(([name, step]) => `${name} ${step === null ? "at random" : `of step ${count(step)}`}`);
  const turn = `Seed ${state.seed}, turn ${seat.episode_step}${seat.ended ? ", ended" : ""}`;
  setText($(".where", card), [turn, sides, others.length && `with ${others.join(", ")}`].filter(Boolean).join("; "));
  showAgents($(".agents", card), seat, state.agent, cardNumber);

  const showRemarks = (selector, ...remarks) => showText($(selector, card), remarks.filter(Boolean).join(", "));
  const hasLast = seat.last_step !== null;
  setText($(".return", card), shown(seat.episode_return));
  showRemarks(".return-by", seat.scored_agents > 1 && `mean of ${seat.scored_agents} agents`, playedBy(seat.first_step, seat.step, seat.step));
  setText($(".last", card), shown(seat.last_return));
  showRemarks(".last-by", hasLast && !state.is_game && `seed ${seat.last_seed}`, hasLast && playedBy(seat.last_first_step, seat.last_step, seat.step));
  setText($(".value", card), shown(seat.value));
  showRemarks(".value-of", seat.agent);
  $(".value", card).parentElement.hidden = Boolean(state.keyboard);
  showText($(".tally", card), seat.tally && tallyText(seat.tally));

  // An ended episode has no action. Its rows keep their room, so that the page does not jump.
  const isActing = seat.branches.length + seat.continuous.length > 0;
  $(".actions", card).style.visibility = isActing ? "visible" : "hidden";
  const line = agentLine(seat, isActing);
  $(".actions-of", card).hidden = !seat.agent || Boolean(state.keyboard);
  setText($(".actions-of", card), line && `${line}. Its return is ${shown(seat.shown.return)}.`);
  if (!isActing) return;
  showEach($(".branches", card), "#branch", seat.branches, showBranch);
  showEach($(".continuous", card), "#slider", seat.continuous, showContinuous);
}
