// Runs an ONNX export with onnxruntime-web. This file knows nothing of the page.
// Audio is a list with one Float32Array for each channel, and codes are a list with one array for each codebook.

import * as ort from "./runtime/ort.wasm.min.mjs";

ort.env.wasm.proxy = true; // Runs the graphs in a worker, so that the page stays responsive.

const CHUNK_SECONDS = 2;
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

export class Codec {
  #folder;
  #sessions = new Map();

  static async load(folder) {
    const response = await fetch(`${folder}/codec.json`);
    if (!response.ok) throw new Error(`${folder}/codec.json could not be fetched (${response.status}).`);
    const description = await response.json();
    if (description.format !== "encodec-jax-onnx" || description.version !== 1) {
      throw new Error(`${folder}/codec.json does not describe an ONNX export of version 1.`);
    }
    const codec = new Codec(folder, description);
    for (const side of ["encoder", "decoder"]) await codec.#session(description.streams ? `${side}_stream` : side);
    return codec;
  }

  constructor(folder, description) {
    this.#folder = folder;
    this.description = description;
  }

  /** Gives {codes, length, scales}, with the codes of all codebooks. */
  async encode(audio, onProgress = () => {}) {
    const { streams, hop } = this.description;
    const length = audio[0].length;
    if (!streams || length < streams.encoder.first_samples) {
      const { codes, scales } = await this.#run("encoder", { audio: toTensor("float32", audio) });
      return { codes: toRows(codes), length, scales: scales?.data };
    }
    const ended = audio.map((channel) => joined([channel, new Float32Array(streams.encoder.final_zeros)]));
    const chunk = Math.max(streams.encoder.first_samples, this.#chunkFrames * hop);
    return { codes: await this.#stream("encoder", ended, chunk, onProgress), length };
  }

  /** The audio from the first `codebooks` codebooks of what `encode` gave. */
  async decode({ codes, length, scales }, codebooks, onProgress = () => {}) {
    const { streams, segment_length } = this.description;
    const kept = codes.slice(0, codebooks);
    let audio;
    if (streams && kept[0].length >= streams.decoder.first_frames) {
      const chunk = Math.max(streams.decoder.first_frames, this.#chunkFrames);
      audio = await this.#stream("decoder", kept, chunk, onProgress);
    } else {
      const inputs = { codes: toTensor("int64", kept) };
      if (scales) inputs.scales = new ort.Tensor("float32", scales.slice(), [1, scales.length]);
      if (segment_length) inputs.length = new ort.Tensor("int64", [length], [1]);
      audio = toRows((await this.#run("decoder", inputs)).audio);
    }
    return audio.map((channel) => channel.subarray(0, length));
  }

  get #chunkFrames() {
    return Math.ceil((CHUNK_SECONDS * this.description.sample_rate) / this.description.hop);
  }

  /** A stream takes the same memory for any length. */
  async #stream(side, rows, chunk, onProgress) {
    const [given, type, result] = side === "encoder" ? ["audio", "float32", "codes"] : ["codes", "int64", "audio"];
    const entries = this.description.streams[side].state;
    const inputs = Object.fromEntries(entries.map((entry) => [entry.input, zeros(entry)]));
    const parts = [];
    for (let start = 0; start < rows[0].length; start += chunk) {
      onProgress(start / rows[0].length);
      inputs[given] = toTensor(type, rows.map((row) => row.subarray(start, start + chunk)));
      const outputs = await this.#run(`${side}_stream`, inputs);
      for (const entry of entries) inputs[entry.input] = outputs[entry.output];
      parts.push(toRows(outputs[result]));
    }
    return parts[0].map((_, index) => joined(parts.map((part) => part[index])));
  }

  async #run(graph, inputs) {
    return (await this.#session(graph)).run(inputs);
  }

  #session(graph) {
    if (!this.#sessions.has(graph)) {
      const address = new URL(`${this.#folder}/${graph}.onnx`, location.href).href;
      this.#sessions.set(graph, ort.InferenceSession.create(address));
    }
    return this.#sessions.get(graph);
  }
}

function zeros({ type, shape }) {
  const sizes = shape.map((size) => (size === "batch" ? 1 : size));
  return new ort.Tensor(type, new ARRAYS[type](sizes.reduce((a, b) => a * b)), sizes);
}

function joined(arrays) {
  const result = new arrays[0].constructor(arrays.reduce((total, array) => total + array.length, 0));
  let start = 0;
  for (const array of arrays) {
    result.set(array, start);
    start += array.length;
  }
  return result;
}

/** A batch of one. It holds a copy, since the worker takes a tensor's memory away. */
function toTensor(type, rows) {
  return new ort.Tensor(type, joined(rows), [1, rows.length, rows[0].length]);
}

function toRows({ data, dims: [, rows, steps] }) {
  return Array.from({ length: rows }, (_, row) => data.subarray(row * steps, (row + 1) * steps));
}
