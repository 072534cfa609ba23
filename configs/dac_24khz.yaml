# The Descript Audio Codec at 24 kHz: 32 codebooks of 1,024 at 75 frames a second, up to 24 kbps.
#   codec train dac_24khz --data /path/to/audio
# Estimated at 6 hours on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
extends: dac_44khz
model:
  sample_rate: 24000
  strides: [2, 4, 5, 8]
  codebooks: 32
