# The Descript Audio Codec at 16 kHz: 12 codebooks of 1,024 at 50 frames a second, up to 6 kbps.
#   codec train dac_16khz --data /path/to/audio
extends: dac_44khz
model:
  sample_rate: 16000
  strides: [2, 4, 5, 8]
  codebooks: 12
