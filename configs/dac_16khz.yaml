# The Descript Audio Codec at 16 kHz: 12 codebooks of 1,024 at 50 frames a second, up to 6 kbps.
#   codec train dac_16khz --data /path/to/audio
# Estimated at 5 hours on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
extends: dac_44khz
model:
  sample_rate: 16000
  strides: [2, 4, 5, 8]
  codebooks: 12
