# The Descript Audio Codec at 44.1 kHz: 9 codebooks of 1,024 at 86 frames a second, up to 7.75 kbps.
#   codec train dac_44khz --data /path/to/audio
model:
  family: dac
