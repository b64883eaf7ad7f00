// What the page draws on canvases. Colours come from the style sheet, so they follow light and dark.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

export const shown = (x) => (x === null || x === undefined ? "–" : digits.format(x));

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
    text(colour, text, x, y, align = "left", room = w) {
      ink(colour);
      pen.textAlign = align;
      pen.fillText(text, x, y, room);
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

export function drawCurve(canvas, { training, evaluation }, playing) {
  const { w, h, box, text, line, dot } = surface(canvas);
  const all = [...training, ...evaluation];
  if (!all.length) return text("quiet", "No episode has ended yet.", w / 2, h / 2, "center");
  const returns = all.map((point) => point[1]);
  const [low, high] = [Math.min(...returns), Math.max(...returns)];
  const end = Math.max(...all.map((point) => point[0]), ...playing);
  const [x, y] = [scale(0, end, 46, w - 16), scale(low, high, h - 46, 10)];
  for (const tick of ticks(low, high, 6)) {
    box("edge", x(0), y(tick), x(end) - x(0), 1);
    text("quiet", Math.abs(tick) < 1e4 ? shown(tick) : compact.format(tick), 40, y(tick), "right", 40);
  }
  for (const tick of ticks(0, end, w / 80)) text("quiet", compact.format(tick), x(tick), h - 28, "center");
  text("quiet", "env steps", x(end / 2), h - 9, "center");
  for (const step of playing) box("mark", x(step) - 1, 4, 2, h - 44);
  line("main", training.map(([step, value]) => [x(step), y(value)]));
  for (const [step, value] of evaluation) dot("ink", x(step), y(value), 2.5);
}

export function drawTraces(canvas, traces, steps) {
  const entries = Object.entries(traces);
  const row = Math.min(Math.max(300 / Math.max(entries.length, 1), 26), 75);
  const { w, box, text, line } = surface(canvas, Math.max(entries.length * row, 300));
  entries.forEach(([name, values], i) => {
    const x = scale(0, steps - 1, 92, w - 64);
    const y = scale(Math.min(...values), Math.max(...values), (i + 1) * row - 6, i * row + 6);
    box("edge", 0, (i + 1) * row - 1, w, 1);
    text("quiet", name, 0, (i + 0.5) * row, "left", 86);
    line("main", values.map((value, t) => [x(t), y(value)]), 1.5);
    text("ink", shown(values.at(-1)), w, (i + 0.5) * row, "right", 60);
  });
}

export function drawActions(canvas, { branches, continuous }) {
  const several = branches.length + continuous.length > 1;
  const { w, box, text } = surface(canvas, branches.length * 62 + continuous.length * 24);
  const left = several ? 64 : 0;
  branches.forEach(({ probs, chosen }, row) => {
    const [floor, cell] = [row * 62 + 40, (w - left) / probs.length];
    if (several) text("quiet", `branch ${row}`, 0, floor - 14);
    probs.forEach((p, i) => {
      const [x, width] = [left + i * cell, Math.max(cell - Math.min(6, cell / 4), 1)];
      box("edge", x, floor, width, 1);
      box(i === chosen ? "main" : "pale", x, floor - 36 * p, width, 36 * p);
      const label = cell > 54 ? `${i}: ${Math.round(100 * p)}%` : cell > 18 ? i : "";
      text(i === chosen ? "ink" : "quiet", label, x + width / 2, floor + 11, "center");
    });
  });
  continuous.forEach(({ taken, low, high, mean, std }, i) => {
    const y = branches.length * 62 + i * 24 + 12;
    const reach = Math.abs(mean) + 3 * std;
    const place = scale(low ?? -reach, high ?? reach, 64, w - 120);
    const x = (value) => Math.min(Math.max(place(value), 64), w - 120);
    text("quiet", `action ${i}`, 0, y);
    box("edge", 64, y - 1, w - 184, 2);
    box("pale", x(mean - std), y - 5, x(mean + std) - x(mean - std), 10);
    box("main", x(taken) - 1.5, y - 9, 3, 18);
    text("ink", `${shown(mean)} ± ${shown(std)}`, w, y, "right", 112);
  });
}
