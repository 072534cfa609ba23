// Pictures of audio and of codes.

/** The lowest and the highest sample in each column, in the canvas's CSS colour. `peak` fills its height. */
export function drawWaveform(canvas, samples, peak) {
  const context = canvas.getContext("2d");
  const { width, height } = canvas;
  context.clearRect(0, 0, width, height);
  context.fillStyle = getComputedStyle(canvas).color;
  for (let x = 0; x < width; x++) {
    let [low, high] = [0, 0];
    for (const value of samples.subarray((x * samples.length) / width, ((x + 1) * samples.length) / width + 1)) {
      [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    context.fillRect(x, (height / 2) * (1 - high / peak) - 1, 1, ((height / 2) * (high - low)) / peak + 2);
  }
}

/** One row for each codebook, with a colour for each code. The codebooks after the first `used` are faint. */
export function drawCodes(canvas, codes, used, codebookSize) {
  const frames = codes[0].length;
  canvas.width = Math.min(frames, 1000);
  canvas.height = codes.length;
  const context = canvas.getContext("2d");
  codes.forEach((row, y) => {
    context.globalAlpha = y < used ? 1 : 0.1;
    for (let x = 0; x < canvas.width; x++) {
      const share = Number(row[Math.floor((x * frames) / canvas.width)]) / codebookSize;
      context.fillStyle = `hsl(${235 - 75 * share} 60% ${30 + 40 * share}%)`;
      context.fillRect(x, y, 1, 1);
    }
  });
}
