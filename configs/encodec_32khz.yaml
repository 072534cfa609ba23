# The non-causal 32 kHz mono model inside MusicGen: 4 codebooks of 2,048 at 50 frames a second.
#   codec train encodec_32khz --data /path/to/music
# Estimated at 4 hours on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
extends: encodec_24khz
model:
  sample_rate: 32000
  causal: false
  padding: zero
  shortcut: identity
  filters: 64
  strides: [4, 4, 5, 8]
  codebooks: 4
  codebook_size: 2048
  bandwidths: [2.2]
quantizer:
  kmeans_frames: 32768
