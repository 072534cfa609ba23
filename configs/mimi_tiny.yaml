# Mimi and its recipe, without the teacher, at a size for tests and for trying a layout. It does not sound good.
#   codec train mimi_tiny
# It takes 1 to 2 minutes on two CPU cores. At its highest bitrate, the validation mel distance falls from 2.59 to 1.04.
extends: mimi
model:
  sample_rate: 8000
  filters: 4
  strides: [8, 8]
  latent_dim: 16
  transformer_layers: 2
  heads: 2
  mlp_dim: 32
  attention_window: 10
  layer_scale: 0.3
  codebooks: 4
  codebook_size: 32
  quantizer: {codebook_dim: 8}
  bandwidths: [0.3125, 0.625, 1.25]
data:
  clip_seconds: 0.128
  valid_clips: 4
  valid_clip_seconds: 0.5
  threads: 1
quantizer:
  kmeans_frames: 512
discriminator:
  windows: [128, 64]
  filters: 4
loss:
  mel_windows: [64, 256]
distillation:
  teacher: null
optimizer:
  learning_rate: 2.0e-3
train:
  steps: 300
  batch_size: 8
  log_every: 10
  checkpoint_every: 100
  validate_every: 100
