# speech_16khz, cut down to what one CPU core trains in an hour. docs/speech-run.md has the command and the results.
extends: speech_16khz
model:
  filters: 24
  strides: [8, 2, 5]  # A large first stride leaves little work at the sample rate.
  last_kernel_size: 3
  lstm_layers: 0
  latent_dim: 32
  codebooks: 3
  bandwidths: [4, 6]
data:
  clip_seconds: 0.3
  valid_clips: 32
  threads: 1
quantizer:
  kmeans_frames: 8192
discriminator:
  start_step: 13001
  warmup_steps: 300
  windows: [512, 256]
  filters: 8
loss:
  waveform: 1
  mel: 4
  adversarial: 1
  feature: 2
  commitment: 0.02
  mel_windows: [64, 256, 512, 1024]
optimizer:
  name: muon
  learning_rate: 5.0e-3
  discriminator_learning_rate: 4.0e-3
  betas: [0.8, 0.99]
  warmup_steps: 20
  final_share: 0.03
train:
  steps: 17000
  batch_size: 8
  checkpoint_every: 1000
  validate_every: 1000
