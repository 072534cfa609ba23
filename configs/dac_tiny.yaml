# DAC and its whole recipe at a size for tests and for trying a layout. It does not sound good.
#   codec train dac_tiny
# It takes 1 to 2 minutes on two CPU cores. At its highest bitrate, the validation mel distance falls from 1.62 to 0.92.
extends: dac_44khz
model:
  sample_rate: 8000
  filters: 4
  strides: [4, 5]
  decoder_width: 16
  latent_dim: 16
  codebooks: 4
  codebook_size: 32
  quantizer:
    codebook_dim: 4
data:
  clip_seconds: 0.1
  gain_db: [-12, 0]  # Validation clips keep their own level, which is mostly below -16 LUFS.
  valid_clips: 4
  valid_clip_seconds: 0.5
  threads: 1
discriminator:
  extra:
    - {kind: period, period: 3, widths: [4, 8, 12, 16, 16]}
    - {kind: banded, window: 128, filters: 4}
loss:
  mel_windows: [32, 128, 512]
optimizer:
  learning_rate: 2.0e-3
  discriminator_learning_rate: 1.0e-3
train:
  steps: 300
  batch_size: 8
  log_every: 10
  checkpoint_every: 100
  validate_every: 100
