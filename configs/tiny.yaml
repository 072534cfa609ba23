# The whole recipe, discriminator included, at a size for tests and for trying a layout. It does not sound good.
#   codec train tiny
# It takes 1 to 2 minutes on two CPU cores. At its highest bitrate, the validation mel distance falls from 1.52 to 0.89.
model:
  sample_rate: 8000
  filters: 4
  strides: [4, 5]
  lstm_layers: 1
  latent_dim: 8
  codebooks: 4
  codebook_size: 32
  bandwidths: [2, 4, 8]
data:
  clip_seconds: 0.1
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
optimizer:
  learning_rate: 2.0e-3
train:
  steps: 300
  batch_size: 8
  log_every: 10
  checkpoint_every: 100
  validate_every: 100
