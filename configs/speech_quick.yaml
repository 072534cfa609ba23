# A streamable speech codec of the spectral family, which learns in minutes on a laptop's CPU.
#   codec train speech_quick --data /path/to/speech
# It takes 2 to 4 minutes on two cores. Trained on a minute of speech, it scores 3.19 in Distill-MOS and 2.53 in DNSMOS at
# 6 kbps, where Opus has 2.64 and 2.78. docs/reference/quality.md has the method.
model:
  family: spectral
  bandwidths: [1.5, 3, 6]
  width: 192
  encoder_blocks: 2
  decoder_blocks: 2
  waveform_hz: 2000
data:
  clip_seconds: 0.48
  speed: [0.79, 1.27]
  flip_sign: true
  gain_db: [-14, 3]
  threads: 1
quantizer:
  kmeans_frames: 4096
  decay: 0.95
  dropout_by_example: true
  dropout_share: 0.4
discriminator:
  start_step: null  # They have gained nothing for their time: see docs/reference/quality.md.
  warmup_steps: 50
  windows: []
  extra: [{kind: magnitude, window: 1024}, {kind: magnitude, window: 512}, {kind: magnitude, window: 128}]
loss:
  balancer: false
  waveform: 0
  mel: 1
  mel_form: compressed_spectrum
  mel_windows: [128, 512]
  mel_contrast: 0.25
  mel_phase: 0.8
  mel_phase_hz: 2000
  adversarial: 0.1
  adversarial_form: least_squares
  feature: 0
  commitment: 0.05
optimizer:
  name: muon
  learning_rate: 7.0e-3
  discriminator_learning_rate: 4.0e-3
  weight_decay: 0.1
  average_decay: 0.98
  betas: [0.9, 0.99]
  warmup_steps: 20
  final_share: 0.03
train:
  steps: 1500
  batch_size: 16
  log_every: 50
  checkpoint_every: 500
  validate_every: 500
