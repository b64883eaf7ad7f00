// The moves that a person can make: buttons on the picture where the env says where they lie, and named ones below it.

import { $, setText, showEach } from "./charts.js";

const MOST_UNFILTERED = 24; // named buttons; with more there is a search box
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

let offer = null; // the moves on the page: their card, position and branches, and whether digits play them
let picked = []; // by branch, the choices of a move that is not complete yet
let sentAt = -Infinity; // until the viewer answers with another position, no second move is sent
let cursor = null; // where on the page the keyboard last was, since a button loses the focus once it is disabled

const buttons = (selector = ":enabled") => [...offer.card.querySelectorAll(`.move${selector}`)].filter((x) => x.offsetParent);

function centre(element) {
  const { x, y, width, height } = element.getBoundingClientRect();
  return [x + width / 2 + scrollX, y + height / 2 + scrollY];
}

function place(element, [left, top, right, bottom]) {
  element.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
}

function showButton(button, { branch, choice, name, legal, area, digit }, isOnBoard) {
  Object.assign(button.dataset, { branch, choice, digit: digit ?? "" });
  Object.assign(button, { disabled: !legal, title: name, ariaLabel: name });
  button.classList.toggle("picked", picked[branch] === choice);
  setText(button, isOnBoard ? "" : name);
  if (isOnBoard) place(button, area);
}

function draw() {
  const { card, branches, hasBoard, hasDigits } = offer;
  const isOnBoard = ({ area }) => hasBoard && area;
  const all = branches.flatMap(({ choices }, branch) => choices.map((choice) => ({ ...choice, branch })));
  const onBoard = all.filter(isOnBoard).sort((a, b) => a.area[1] - b.area[1] || a.area[0] - b.area[0]);
  const named = all.filter((choice) => !isOnBoard(choice) && (choice.legal || !choice.area || branches[choice.branch].size <= MOST_UNFILTERED));
  if (hasDigits) [...onBoard, ...named].forEach((choice, i) => (choice.digit = i + 1));
  const search = $(".search", card);
  search.hidden = named.length <= MOST_UNFILTERED;
  const found = named.filter(({ name }) => search.hidden || name.toLowerCase().includes(search.value.trim().toLowerCase()));
  showEach($(".areas", card), "#move", onBoard, (button, choice) => showButton(button, choice, true));
  showEach($(".named", card), "#move-group", branches, (group, { key }, branch) => {
    setText($(".key", group), key);
    showEach($(".buttons", group), "#move", found.filter((x) => x.branch === branch), (button, choice) => showButton(button, choice, false));
  });
}

// Focuses the legal move that is nearest to the cursor, or with a `direction` the next one that way.
function focusMove(direction) {
  function cost(button) {
    const [x, y] = centre(button).map((at, axis) => at - (cursor?.[axis] ?? at));
    if (!direction || !cursor) return Math.hypot(x, y);
    const [ahead, aside] = [x * direction[0] + y * direction[1], Math.abs(x * direction[1] + y * direction[0])];
    return ahead > 1 ? ahead + 3 * aside : Infinity;
  }
  const [nearest] = buttons().map((button) => [cost(button), button]).filter(([x]) => x < Infinity).sort(([a], [b]) => a - b);
  nearest?.[1].focus();
}

// `played` are the moves to mark on the picture. Without `hasKeys`, the digits and arrows are left to a recording.
export function showMoves(card, moves, hasBoard, played, hasKeys) {
  $(".areas", card).hidden = $(".moves", card).hidden = !moves;
  showEach($(".marks", card), "#mark", hasBoard ? played.flatMap(({ areas }) => areas) : [], place);
  if (!moves) return void (offer = null);
  if (offer?.card === card && offer.position === moves.position && offer.hasBoard === hasBoard) return;
  const hasDigits = hasKeys && moves.branches.length === 1 && moves.branches[0].size <= 9;
  [offer, picked, sentAt] = [{ card, ...moves, hasBoard, hasKeys, hasDigits }, [], -Infinity];
  $(".search", card).value = "";
  setText($(".keys", card), hasKeys ? `Click a move, or use ${hasDigits ? "its digit, or " : ""}the arrows and Enter. N starts a new game.` : "");
  draw();
  if (cursor && document.activeElement.matches("body, .move")) focusMove();
}

export function connectMoves(send) {
  function pick({ dataset }) {
    if (performance.now() - sentAt < 1000) return;
    picked[dataset.branch] = Number(dataset.choice);
    if (!offer.branches.every((_, branch) => branch in picked)) return draw();
    sentAt = performance.now();
    send({ move: { position: offer.position, choices: picked } });
    picked = [];
  }
  const seats = $("#seats");
  seats.addEventListener("input", ({ target }) => target.matches(".search") && draw());
  seats.addEventListener("focusin", ({ target }) => target.matches(".move:focus-visible") && (cursor = centre(target)));
  addEventListener("pointerdown", () => (cursor = null));
  // The model may have answered before the second click of a double click comes.
  seats.addEventListener("click", ({ target, detail }) => target.matches(".move") && detail < 2 && pick(target));
  addEventListener("keydown", (event) => {
    const { key, target, repeat } = event;
    if (!offer || event.altKey || event.metaKey || event.ctrlKey) return;
    if (repeat && !DIRECTIONS[key] && target.matches(".move")) return event.preventDefault();
    if (target.matches(".search") && key !== "ArrowDown") {
      const found = buttons(":enabled:not(.areas *)");
      const exact = found.find((button) => button.title === target.value.trim()) ?? (found.length === 1 && found[0]);
      if (key === "Enter" && !repeat && exact) pick(exact);
      return;
    }
    if (!offer.hasKeys || target.matches("select")) return;
    if (DIRECTIONS[key]) {
      event.preventDefault();
      focusMove(target.matches(".move") ? DIRECTIONS[key] : undefined);
    } else if (!repeat && key.toLowerCase() === "n") send({ restart: true });
    else if (!repeat && /^[1-9]$/.test(key)) buttons(`:enabled[data-digit="${key}"]`).forEach(pick);
  });
}
