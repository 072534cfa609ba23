# Meta's non-causal 48 kHz stereo model, which codes 1 s segments, each at its own loudness.
#   codec train encodec_48khz --data /path/to/music
# Estimated at 7 hours on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
extends: encodec_24khz
model:
  sample_rate: 48000
  channels: 2
  causal: false
  norm: group
  codebooks: 16
  bandwidths: [3, 6, 12, 24]
  loudness_scale: true
  segment_seconds: 1.0
discriminator:
  windows: [2048, 4096, 1024, 512, 256]
  update_probability: 0.5
