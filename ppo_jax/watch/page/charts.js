// What the page draws on canvases, and how it writes numbers and lists. Colours come from the style sheet, for light and dark.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, signDisplay: "negative" });

export const $ = (selector, within = document) => within.querySelector(selector);
export const count = (x) => x.toLocaleString("en");

export function shown(x) {
  if (x === null || x === undefined) return "–";
  return (x && Math.abs(x) < 1e-3 ? x.toExponential(1) : digits.format(x)).replace("-", "−");
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Gives `parent` a copy of a template for each item, and shows the item in it.
export function showEach(parent, template, items, showItem) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append($(template).content.firstElementChild.cloneNode(true));
  items.forEach((item, i) => showItem(parent.children[i], item, i));
}

function surface(canvas, height) {
  if (height) canvas.style.height = `${height}px`;
  const [w, h, ratio] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [w * ratio, h * ratio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const ink = (name) => (pen.fillStyle = pen.strokeStyle = style.getPropertyValue(`--${name}`));
  pen.scale(ratio, ratio);
  Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle", lineJoin: "round" });
  return {
    w,
    h,
    box: (colour, ...place) => (ink(colour), pen.fillRect(...place)),
    widest: (texts) => Math.max(0, ...texts.map((text) => pen.measureText(text).width)),
    text(colour, text, x, y, align = "left") {
      ink(colour);
      pen.textAlign = align;
      pen.fillText(text, x, y);
    },
    line(colour, points, width = 2) {
      ink(colour);
      pen.lineWidth = width;
      pen.beginPath();
      for (const point of points) pen.lineTo(...point);
      pen.stroke();
    },
    dot(colour, x, y, radius) {
      ink(colour);
      pen.beginPath();
      pen.arc(x, y, radius, 0, 2 * Math.PI);
      pen.fill();
    },
  };
}

const scale = (low, high, from, to) => (x) => from + (high > low ? (x - low) / (high - low) : 0.5) * (to - from);

function ticks(low, high, count) {
  if (!(high > low)) return [low];
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const gap = power * [1, 2, 5, 10].find((n) => (high - low) / (n * power) <= count);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// Returns a function from a place on the canvas to its step. `kept` and `playing` are the steps of models, and each of
// `lessons` gets a band.
export function drawCurve(canvas, { training, evaluation }, kept, playing, lessons) {
  const { w, h, box, widest, text, line, dot } = surface(canvas);
  const all = [...training, ...evaluation];
  const values = all.map((point) => point[1]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const levels = all.length ? ticks(low, high, 6) : [];
  const label = (level) => (Math.abs(level) < 1e4 ? shown(level) : compact.format(level).replace("-", "−"));
  const end = Math.max(1, ...all.map((point) => point[0]), ...kept, ...playing);
  const left = widest(levels.map(label)) + 10;
  const top = lessons.length ? 22 : 4; // below their labels
  const [x, y] = [scale(0, end, left, w - 18), scale(low, high, h - 56, top + 6)];
  lessons.forEach(({ step, number, name }, i) => {
    const [from, to] = [x(i ? step : 0), x(lessons[i + 1]?.step ?? end)];
    if (i % 2) box("page", from, 0, to - from, h - 48);
    const fitting = [name && `lesson ${number}: ${name}`, `lesson ${number}`, `${number}`].find((form) => form && widest([form]) < to - from - 4);
    if (fitting) text("quiet", fitting, (from + to) / 2, 10, "center");
  });
  if (!all.length) text("quiet", "The logs have no such value yet.", w / 2, h / 2 - 20, "center");
  for (const level of levels) {
    box("edge", x(0), y(level), x(end) - x(0), 1);
    text("quiet", label(level), left - 8, y(level), "right");
  }
  for (const step of kept) box("quiet", x(step) - 0.5, h - 48, 1, 8);
  for (const tick of ticks(0, end, w / 80)) text("quiet", compact.format(tick), x(tick), h - 28, "center");
  text("quiet", "env steps", x(end / 2), h - 9, "center");
  // The second marker is narrower, so that both show where they meet.
  playing.forEach((step, i) => box(i ? "second" : "first", x(step) - (i ? 1 : 2), top, i ? 2 : 4, h - 40 - top));
  line("main", training.map(([step, value]) => [x(step), y(value)]));
  for (const [step, value] of evaluation) dot("ink", x(step), y(value), 2.5);
  return scale(left, w - 18, 0, end);
}

export function drawTraces(canvas, traces, steps) {
  const entries = Object.entries(traces);
  const row = Math.min(Math.max(300 / Math.max(entries.length, 1), 26), 75);
  const { w, box, widest, text, line } = surface(canvas, entries.length * row);
  const x = scale(0, steps - 1, Math.min(widest(Object.keys(traces)) + 8, w / 2), w - 70);
  entries.forEach(([name, values], i) => {
    const y = scale(Math.min(...values), Math.max(...values), (i + 1) * row - 6, i * row + 6);
    box("edge", 0, (i + 1) * row - 1, w, 1);
    line("main", values.map((value, t) => [x(t), y(value)]), 1.5);
    text("quiet", name, 0, (i + 0.5) * row);
    text("ink", shown(values.at(-1)), w, (i + 0.5) * row, "right");
  });
}
