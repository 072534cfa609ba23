# A streamable speech codec for one accelerator: 50 frames a second, no wait at the start of a stream.
#   codec train speech_16khz --data /path/to/speech
# Estimated at 3 hours on one H100 (see docs/reference/performance.md). It has not been run to the end.
extends: encodec_24khz
model:
  sample_rate: 16000
  padding: zero
  shortcut: identity
  codebooks: 12
  bandwidths: [1.5, 3, 6]
data:
  mix: [0, 0]
discriminator:
  windows: [512, 1024, 256, 128]
optimizer:
  warmup_steps: 500
  final_share: 0.1
train:
  steps: 200000
  batch_size: 32
