# speech_quick at 24 kHz, for music. docs/speech-run.md has the results.
#   codec train examples/music_trial.yaml --data /path/to/music
extends: speech_quick
model:
  sample_rate: 24000
  stride: 480
  codebooks: 24
  latent_dim: 96
  bandwidths: [6, 12]
loss:
  mel_windows: [256, 1024]
train:
  steps: 500
