# A streamable speech codec of the spectral family, which learns in minutes on a laptop's CPU. It has no discriminator.
#   codec train speech_quick --data /path/to/speech
# docs/speech-run.md has its run time and scores.
model:
  family: spectral
  bandwidths: [1.5, 3, 6]
data:
  clip_seconds: 0.48
  speed: [0.79, 1.27]
  flip_sign: true
  gain_db: [-14, 3]
  threads: 1
quantizer:
  kmeans_frames: 4096
  decay: 0.95
  skip_share: 0.5  # The layers find a waveform's phase sooner without the quantizer's noise.
  dropout_by_example: true
  dropout_share: 0.25
discriminator:
  start_step: null
loss:
  balancer: false
  waveform: 0
  mel: 1
  mel_form: compressed_spectrum
  mel_windows: [128, 512]
  commitment: 0.25
optimizer:
  name: muon
  learning_rate: 1.0e-2
  weight_decay: 0.25
  average_decay: 0.95
  betas: [0.9, 0.99]
  warmup_steps: 20
  final_share: 0.02
train:
  steps: 1000
  batch_size: 24
  log_every: 50
  checkpoint_every: 500
  validate_every: 500
