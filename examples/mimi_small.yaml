# A Mimi-style codec at 16 kHz, cut down for one CPU core, where a step with its teacher takes about two seconds.
#   codec train examples/mimi_small.yaml --data /path/to/speech
extends: mimi
model:
  sample_rate: 16000
  filters: 8
  strides: [4, 4, 5, 8]
  latent_dim: 96
  transformer_layers: 2
  heads: 2
  mlp_dim: 256
  layer_scale: 0.1
  codebooks: 8
  codebook_size: 256
  quantizer: {codebook_dim: 32}
  bandwidths: [0.1, 0.4, 0.8]
data:
  clip_seconds: 1.28
  valid_clips: 16
  valid_clip_seconds: 4
  threads: 1
quantizer:
  kmeans_frames: 2048
discriminator:
  windows: [512]
  filters: 4
loss:
  waveform: 0.5
  mel: 4
  adversarial: 0.5
  feature: 0.5
  commitment: 0.05
optimizer:
  name: muon
  learning_rate: 4.0e-3
  betas: [0.8, 0.99]
  warmup_steps: 20
  final_share: 0.1
train:
  steps: 360
  batch_size: 4
  log_every: 20
  checkpoint_every: 120
  validate_every: 120
