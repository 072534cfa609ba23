// Audio into and out of the browser: files, the microphone, and WAV for the players.

/** At most `seconds` of a file, at this rate and with this many channels, and the file's whole duration. */
export async function readAudio(blob, rate, channels, seconds) {
  const decoded = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await blob.arrayBuffer());
  const length = Math.min(decoded.length, seconds * rate);
  const given = Array.from({ length: decoded.numberOfChannels }, (_, index) => decoded.getChannelData(index));
  // The browser's own mixing drops channels, unless there are 1, 2, 4 or 6.
  const sources = (index) => (given.length === channels ? [given[index]] : given);
  const audio = Array.from({ length: channels }, (_, index) => mean(sources(index), length));
  return { audio, duration: decoded.duration };
}

function mean(channels, length) {
  const mixed = new Float32Array(length);
  for (const channel of channels) mixed.forEach((_, step) => (mixed[step] += channel[step] / channels.length));
  return mixed;
}

/** Starts the microphone. `finished` gives the recording after `stop()`, or after `seconds`. */
export async function record(seconds) {
  const untouched = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const stream = await navigator.mediaDevices.getUserMedia({ audio: untouched });
  // A browser that cannot record PCM gets a bitrate at which its own codec is hardly heard.
  const pcm = "audio/webm;codecs=pcm";
  const options = MediaRecorder.isTypeSupported(pcm) ? { mimeType: pcm } : { audioBitsPerSecond: 256000 };
  const recorder = new MediaRecorder(stream, options);
  const timer = setTimeout(() => recorder.stop(), 1000 * seconds);
  const finished = new Promise((resolve) => {
    recorder.ondataavailable = (event) => {
      clearTimeout(timer);
      stream.getTracks().forEach((track) => track.stop());
      resolve(event.data);
    };
  });
  recorder.start();
  return { stop: () => recorder.stop(), finished };
}

/** A WAV file of 32-bit floats. */
export function toWav(audio, rate) {
  const [channels, length] = [audio.length, audio[0].length];
  const samples = new Float32Array(channels * length);
  audio.forEach((channel, index) => channel.forEach((value, step) => (samples[step * channels + index] = value)));
  const [u16, u32] = [(...values) => Uint16Array.from(values), (...values) => Uint32Array.from(values)];
  const format = [u16(3, channels), u32(rate, 4 * channels * rate), u16(4 * channels, 32)];
  const size = samples.byteLength;
  return new Blob(["RIFF", u32(36 + size), "WAVEfmt ", u32(16), ...format, "data", u32(size), samples], {
    type: "audio/wav",
  });
}
