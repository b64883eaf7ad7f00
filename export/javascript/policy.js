// This module runs an exported model with onnxruntime-web, in a page or in node.

import * as ort from "onnxruntime-web";

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, uint8: Uint8Array, bool: Uint8Array };
const METADATA_PROPS = 14; // the number of that field in ONNX's ModelProto
const LENGTH_DELIMITED = 2; // protobuf's wire type for text and messages

/** A Policy runs a model on one observation at a time, and keeps its memory if it has one. */
export class Policy {
  /**
   * Loads a model from the file's bytes, or from its URL. `sample` draws the actions, or takes the most likely
   * ones. By default the model's metadata says.
   */
  static async load(model, { sample } = {}) {
    ort.env.wasm.numThreads = 1; // more would need a page that is cross-origin isolated
    const isUrl = typeof model === "string" || model instanceof URL;
    const bytes = new Uint8Array(isUrl ? await download(model) : model);
    return new Policy(await ort.InferenceSession.create(bytes), readMetadata(bytes), sample);
  }

  constructor(session, metadata, sample = metadata.sample === "true") {
    if (!metadata.observation_space) throw new Error("The model lacks ppo_jax's metadata. Give one that it exported.");
    if (sample && metadata.deterministic) throw new Error("The model was exported with --deterministic, so it cannot sample.");
    this.session = session;
    this.metadata = metadata;
    this.sample = sample;
    this.leaves = leavesOf(JSON.parse(metadata.observation_space), "obs");
    this.reset();
  }

  /** Clears the memory. Call it at the start of each episode. */
  reset() {
    const memory = this.session.inputMetadata.find(({ name }) => name === "memory");
    this.memory = memory && new Float32Array(memory.shape[1]);
  }

  /**
   * Runs one step. `inputs` has `obs`, or each `obs.<key>`, and any `action_mask`: numbers or arrays, raw.
   * Returns every output by name, as a number or a flat array. `action`, or each `action.<key>`, is the one to
   * take, so with `sample` it is the sampled one. It throws for a value that an input cannot hold, such as NaN,
   * and the memory then stays as it was.
   */
  async act(inputs) {
    const feeds = {};
    for (const { name, type, shape } of this.session.inputMetadata) {
      const value = name === "memory" ? this.memory : inputs[name];
      if (value === undefined) throw new Error(`The model needs ${name}.`);
      const flat = flatten(value);
      const size = shape.slice(1).reduce((a, b) => a * b, 1);
      if (flat.length !== size) throw new Error(`${name} has ${flat.length} values, and the model takes ${size}.`);
      checkValues(name, flat, type, this.leaves[name]);
      const data = ARRAYS[type].from(flat, type === "int64" ? (x) => BigInt(x) : (x) => Number(x));
      feeds[name] = new ort.Tensor(type, data, [1, ...shape.slice(1)]);
    }
    const outputs = {};
    for (const [name, { data, dims }] of Object.entries(await this.session.run(feeds))) {
      outputs[name] = dims.length === 1 ? Number(data[0]) : Array.from(data, (x) => Number(x));
    }
    for (const name of this.sample ? Object.keys(outputs) : []) outputs[name] = outputs[`sampled_${name}`] ?? outputs[name];
    this.memory = outputs.next_memory;
    return outputs;
  }
}

/** Returns the numbers of a value, which may be nested arrays, as one array. */
function flatten(value) {
  if (ArrayBuffer.isView(value)) return value;
  return [value].flat(Infinity).flatMap((x) => (ArrayBuffer.isView(x) ? Array.from(x) : x));
}

/** Throws for a value that a typed array would change, or that the model would answer with nonsense. */
function checkValues(name, values, type, leaf) {
  if (type === "uint8" && (values instanceof Uint8Array || values instanceof Uint8ClampedArray)) return;
  const rangeOf = wholeRanges(type, leaf);
  values.forEach((value, i) => {
    const x = ["number", "bigint", "boolean"].includes(typeof value) ? Number(value) : NaN;
    const [low, high] = rangeOf?.(i) ?? [];
    if (rangeOf ? Number.isInteger(x) && low <= x && x <= high : Number.isFinite(Math.fround(x))) return;
    const shown = typeof value === "string" ? JSON.stringify(value) : value;
    const wanted = rangeOf ? `a whole number from ${low} to ${high}` : "a finite float32 number";
    throw new Error(`The policy was given ${name}[${i}] = ${shown}. Give ${wanted}.`);
  });
}

/** Returns a function from an element's index to its lowest and highest value, or null for floats. */
function wholeRanges(type, leaf) {
  if (type === "float32") return null;
  if (type === "uint8") return () => [0, 255];
  if (type === "bool" || leaf.type === "MultiBinary") return () => [0, 1];
  const [starts, counts] = [flatten(leaf.start), flatten(leaf.n ?? leaf.nvec)];
  return (i) => [starts[i], starts[i] + counts[i] - 1];
}

/** Returns the leaves of a space in the metadata, under the names of the model's inputs. */
function leavesOf(space, name) {
  if (!space.spaces) return { [name]: space };
  const parts = space.type === "Dict" ? space.spaces : [...space.spaces.entries()];
  return Object.assign({}, ...parts.map(([key, part]) => leavesOf(part, `${name}.${key}`)));
}

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} cannot be loaded: HTTP status ${response.status}.`);
  return response.arrayBuffer();
}

/** Returns the metadata of a valid ONNX file as text by key, which onnxruntime-web does not give. */
export function readMetadata(bytes) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const text = (entry, number) => decoder.decode(fields(entry, number).at(-1));
  return Object.fromEntries(fields(bytes, METADATA_PROPS).map((entry) => [text(entry, 1), text(entry, 2)]));
}

/** Returns the contents of each field with this number, in a protobuf message of integers and bytes. */
function fields(message, number) {
  let at = 0;
  function varint() {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = message[at++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  }
  const found = [];
  while (at < message.length) {
    const [tag, value] = [varint(), varint()];
    if (tag % 8 !== LENGTH_DELIMITED) continue;
    if (tag >> 3 === number) found.push(message.subarray(at, at + value));
    at += value;
  }
  return found;
}
