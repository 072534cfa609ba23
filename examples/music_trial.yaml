# A spectral codec at 24 kHz that codes every bin, for music. docs/reference/quality.md has the results.
#   codec train examples/music_trial.yaml --data /path/to/music
model:
  family: spectral
  bandwidths: [6, 12]
  sample_rate: 24000
  stride: 480
  codebooks: 24
  latent_dim: 96
data:
  clip_seconds: 0.48
  speed: [0.79, 1.27]
  flip_sign: true
  gain_db: [-14, 3]
  threads: 1
quantizer:
  kmeans_frames: 4096
  decay: 0.95
  skip_share: 0.5
  dropout_by_example: true
  dropout_share: 0.25
discriminator:
  start_step: null
loss:
  balancer: false
  waveform: 0
  mel: 1
  mel_form: compressed_spectrum
  mel_windows: [256, 1024]
  commitment: 0.25
optimizer:
  name: muon
  learning_rate: 0.01
  weight_decay: 0.25
  average_decay: 0.95
  betas: [0.9, 0.99]
  warmup_steps: 20
  final_share: 0.02
train:
  steps: 500
  batch_size: 24
  log_every: 50
  checkpoint_every: 500
  validate_every: 500
