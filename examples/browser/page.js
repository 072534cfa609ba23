// The page's controls. A recording is encoded once, and each bitrate decodes a prefix of its codebooks.

import { readAudio, record, toWav } from "./audio.js";
import { Codec } from "./codec.js";
import { drawCodes, drawWaveform } from "./drawing.js";

const LONGEST_SECONDS = 600;
const LONGEST_SECONDS_IN_ONE_PASS = 20; // WebAssembly has 4 GB, and a wide model needs much of that.

const element = (id) => document.getElementById(id);
let codec, longest, clip, microphone;
let latest = { controller: new AbortController(), ended: Promise.resolve() };

function say(text, failed = false) {
  element("status").textContent = text;
  element("status").classList.toggle("failed", failed);
}

/** Runs a job in place of the one in progress. A job stops itself with `signal.throwIfAborted()` after each wait. */
function start(job) {
  const [earlier, controller] = [latest, new AbortController()];
  earlier.controller.abort();
  // The graphs take one run at a time.
  latest = { controller, ended: earlier.ended.then(() => run(job, controller.signal)) };
}

/** Keeps the controls off during the job, and shows its error if it has one. */
async function run(job, signal) {
  const focused = document.activeElement;
  element("controls").disabled = true;
  try {
    await job(signal);
  } catch (error) {
    if (!signal.aborted) say(error.message ?? String(error), true);
  }
  element("controls").disabled = !codec;
  focused?.focus();
}

async function timed(verb, signal, job) {
  say(`${verb}…`);
  const began = performance.now();
  const result = await job((share) => {
    signal.throwIfAborted();
    say(`${verb}… ${Math.round(100 * share)}%`);
  });
  signal.throwIfAborted();
  return [result, (performance.now() - began) / 1000];
}

async function loadModel() {
  codec = await Codec.load("model");
  const { family, sample_rate, channels, hop, bandwidths, default_kbps, streams, segment_length } = codec.description;
  longest = streams || segment_length ? LONGEST_SECONDS : LONGEST_SECONDS_IN_ONE_PASS;
  const facts = [family, `${sample_rate / 1000} kHz`, channels === 1 ? "mono" : "stereo"];
  element("model").textContent = [...facts, `${rounded(sample_rate / hop)} frames a second`].join(" · ");
  for (const { kbps, codebooks } of bandwidths) {
    const choice = element("choice").content.cloneNode(true);
    Object.assign(choice.querySelector("input"), { value: codebooks, checked: kbps === default_kbps });
    choice.querySelector("span").textContent = rounded(kbps);
    element("bitrates").append(choice);
  }
  say("Choose a file, drop one here, or record.");
}

async function encode(blob, name, signal) {
  if (!codec) return; // The message about the model stays.
  const { sample_rate, channels } = codec.description;
  clip = undefined;
  element("result").hidden = true;
  pausePlayers();
  say(`Reading ${name}…`);
  const { audio, duration } = await readAudio(blob, sample_rate, channels, longest).catch(() => {
    throw new Error(`${name} holds no audio that this browser can read.`);
  });
  signal.throwIfAborted();
  if (!audio.every((channel) => channel.every(Number.isFinite))) throw new Error(`${name} holds NaN or infinity.`);
  const [encoded, seconds] = await timed("Encoding", signal, (onProgress) => codec.encode(audio, onProgress));
  const peak = audio[0].reduce((highest, value) => Math.max(highest, Math.abs(value)), 1e-3);
  clip = { encoded, peak, encodingSeconds: seconds, cut: duration > longest };
  element("name").textContent = name;
  show("original", audio);
  await decode(signal);
}

async function decode(signal) {
  const { sample_rate, hop, codebook_size } = codec.description;
  const { encoded } = clip;
  const codebooks = Number(element("bitrates").querySelector(":checked").value);
  const decodeAll = (onProgress) => codec.decode(encoded, codebooks, onProgress);
  const [audio, seconds] = await timed("Decoding", signal, decodeAll);
  show("decoded", audio);
  drawCodes(element("codes"), encoded.codes, codebooks, codebook_size);

  const duration = encoded.length / sample_rate;
  const bitsInAFrame = codebooks * Math.ceil(Math.log2(codebook_size));
  const bytes = Math.ceil((bitsInAFrame * encoded.codes[0].length) / 8) + (encoded.scales?.byteLength ?? 0);
  element("rate").textContent = `${rounded((bitsInAFrame * sample_rate) / hop / 1000)} kbps`;
  element("used").textContent = `${codebooks} of ${encoded.codes.length} codebooks`;
  element("duration").textContent = `${rounded(duration)} s`;
  element("size").textContent = `${bytes.toLocaleString("en")} bytes`;
  element("ratio").textContent = `${rounded((2 * audio.length * encoded.length) / bytes)}× smaller`;
  element("speed").textContent = `${rounded(duration / (clip.encodingSeconds + seconds))}× real time`;

  const codes = encoded.codes.slice(0, codebooks).map((row) => Array.from(row, Number));
  const saved = { codes, length: encoded.length, scales: encoded.scales ? [...encoded.scales] : null };
  link(element("save"), "href", new Blob([JSON.stringify(saved)], { type: "application/json" }));
  element("result").hidden = false;
  say(clip.cut ? `Done. Only the first ${longest} s were coded, which is this page's limit for this model.` : "Done.");
  // A browser may refuse to play before the user has pressed the player's own button.
  element("decoded").querySelector("audio").play().catch(() => {});
}

function show(id, audio) {
  drawWaveform(element(id).querySelector("canvas"), audio[0], clip.peak);
  link(element(id).querySelector("audio"), "src", toWav(audio, codec.description.sample_rate));
}

function link(target, attribute, blob) {
  URL.revokeObjectURL(target[attribute]);
  target[attribute] = URL.createObjectURL(blob);
}

function rounded(number) {
  return Number(number.toPrecision(3));
}

function pausePlayers(except) {
  document.querySelectorAll("audio").forEach((player) => player !== except && player.pause());
}

async function recordAndEncode(signal) {
  microphone = await record(longest).catch((error) => {
    throw new Error(`The microphone could not be opened: ${error.message}.`);
  });
  signal.onabort = microphone.stop;
  if (signal.aborted) microphone.stop();
  pausePlayers();
  showRecording(true);
  say("Recording…");
  const blob = await microphone.finished;
  microphone = undefined;
  showRecording(false);
  signal.throwIfAborted();
  await encode(blob, "Your recording", signal);
}

function showRecording(on) {
  element("record").textContent = on ? "Stop" : "Record";
  element("record").classList.toggle("recording", on);
  element("controls").disabled = !on;
  element("choose").disabled = element("bitrates").disabled = on;
  if (on) element("record").focus();
}

function take(file) {
  if (file) start((signal) => encode(file, file.name, signal));
}

element("choose").onclick = () => element("file").click();
element("file").onchange = ({ target }) => {
  take(target.files[0]);
  target.value = ""; // The same file can then be chosen again.
};
element("record").onclick = () => (microphone ? microphone.stop() : start(recordAndEncode));
element("bitrates").onchange = () => clip && start(decode);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  take(event.dataTransfer.files[0]);
};
for (const player of document.querySelectorAll("audio")) player.onplay = () => pausePlayers(player);
start(loadModel);
