// This module runs an exported model with onnxruntime-web, in a page or in node.

import * as ort from "onnxruntime-web";

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, uint8: Uint8Array, bool: Uint8Array };

/** A Policy runs a model on one observation at a time, and keeps its memory if it has one. */
export class Policy {
  /** Loads a model from the file's bytes, or from its URL. */
  static async load(model) {
    ort.env.wasm.numThreads = 1; // more would need a page that is cross-origin isolated
    return new Policy(await ort.InferenceSession.create(model));
  }

  constructor(session) {
    this.session = session;
    this.reset();
  }

  /** Clears the memory. Call it at the start of each episode. */
  reset() {
    const memory = this.session.inputMetadata.find(({ name }) => name === "memory");
    this.memory = memory && new Float32Array(memory.shape[1]);
  }

  /**
   * Runs one step. `inputs` has `obs`, or each `obs.<key>`, and any `action_mask`: numbers or arrays, raw.
   * Returns every output by name, as a number or a flat array.
   */
  async act(inputs) {
    const feeds = {};
    for (const { name, type, shape } of this.session.inputMetadata) {
      const value = name === "memory" ? this.memory : inputs[name];
      if (value === undefined) throw new Error(`The model needs ${name}.`);
      const flat = ArrayBuffer.isView(value) ? value : [value].flat(Infinity);
      const data = ARRAYS[type].from(flat, type === "int64" ? (x) => BigInt(x) : (x) => Number(x));
      feeds[name] = new ort.Tensor(type, data, [1, ...shape.slice(1)]);
    }
    const outputs = {};
    for (const [name, { data, dims }] of Object.entries(await this.session.run(feeds))) {
      outputs[name] = dims.length === 1 ? Number(data[0]) : Array.from(data, (x) => Number(x));
    }
    this.memory = outputs.next_memory;
    return outputs;
  }
}
