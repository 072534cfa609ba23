# The Descript Audio Codec at 44.1 kHz: 9 codebooks of 1,024 at 86 frames a second, up to 7.75 kbps.
#   codec train dac_44khz --data /path/to/audio
# The recipe is that of Descript's released configs.
# Estimated at 7 hours on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
model:
  family: dac
data:
  clip_seconds: 0.38
  loudness_lufs: -16
  gain_db: [-20, 4]  # Recordings are validated and coded at their own level, where Descript's tools normalise them.
  rotate_phase: true
quantizer:
  dropout_by_example: true
  dropout_to: any_count
  dropout_share: 0.5
discriminator:
  windows: []
  extra:
    - {kind: period, period: 2}
    - {kind: period, period: 3}
    - {kind: period, period: 5}
    - {kind: period, period: 7}
    - {kind: period, period: 11}
    - {kind: banded, window: 2048}
    - {kind: banded, window: 1024}
    - {kind: banded, window: 512}
loss:
  balancer: false
  waveform: 0
  mel: 15
  adversarial: 1
  feature: 2
  commitment: 0.25
  mel_form: log_magnitude
  mel_windows: [32, 64, 128, 256, 512, 1024, 2048]
  adversarial_form: least_squares
  adversarial_reduction: sum
optimizer:
  learning_rate: 1.0e-4
  discriminator_learning_rate: 1.0e-4
  betas: [0.8, 0.99]
  rate_decay: 0.999996
  weight_decay: 0.01
  clip_norm: 1000
  discriminator_clip_norm: 10
  average_decay: 0
train:
  steps: 400000
  batch_size: 72
