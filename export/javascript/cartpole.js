// This script implements CartPole in JavaScript, and lets an exported model play it:
//   node cartpole.js policy.onnx

import { readFile } from "node:fs/promises";
import { Policy } from "./policy.js";

const [GRAVITY, CART, POLE, HALF_LENGTH, FORCE, DT] = [9.8, 1, 0.1, 0.5, 10, 0.02];
const EPISODES = 10;

function step([x, speed, angle, spin], action) {
  const [sin, cos, mass] = [Math.sin(angle), Math.cos(angle), CART + POLE];
  const push = ((action ? FORCE : -FORCE) + POLE * HALF_LENGTH * spin ** 2 * sin) / mass;
  const angularAcceleration =
    (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - (POLE * cos ** 2) / mass));
  const acceleration = push - (POLE * HALF_LENGTH * angularAcceleration * cos) / mass;
  return [x + DT * speed, speed + DT * acceleration, angle + DT * spin, spin + DT * angularAcceleration];
}

if (!process.argv[2]) {
  console.error("usage: node cartpole.js policy.onnx");
  process.exit(2);
}
const policy = await Policy.load(await readFile(process.argv[2]));
let total = 0;
for (let episode = 0; episode < EPISODES; episode++) {
  policy.reset();
  let obs = [1, 2, 3, 4].map((i) => 0.05 * Math.sin(i * (episode + 1) * 12.9));
  for (let t = 0; t < 500 && Math.abs(obs[0]) < 2.4 && Math.abs(obs[2]) < Math.PI / 15; t++, total++) {
    obs = step(obs, (await policy.act({ obs })).action);
  }
}
console.log(`Mean return over ${EPISODES} episodes: ${total / EPISODES}`);
