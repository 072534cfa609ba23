# A new, fast decoder for the tokens of a trained speech model.
#   codec train light_decoder --init kyutai/mimi --data /path/to/speech
# With Mimi it takes two hours on two CPU cores. docs/reference/quality.md has its scores.
# For a higher rate, add model.decoder.sample_rate=48000. The decoder's frames follow from the model's.
model:
  decoder:
    family: spectral
    width: 256
    decoder_blocks: 5
    waveform_hz: 4000
data:
  clip_seconds: 0.64
  speed: [0.85, 1.18]
  flip_sign: true
  gain_db: [-12, 4]
  valid_clips: 16
quantizer:
  dropout_by_example: true
  dropout_to: any_count
discriminator:
  start_step: 9701
  warmup_steps: 200
  windows: []
  extra: [{kind: magnitude, window: 1024}, {kind: magnitude, window: 512}, {kind: magnitude, window: 128}]
loss:
  balancer: false
  waveform: 0
  mel: 1
  mel_form: compressed_spectrum
  mel_windows: [192, 768]
  mel_contrast: 0.25
  mel_phase: 1
  mel_phase_hz: 4000
  extra: [{kind: correlation, window: 512, weight: 0.5}]
  adversarial: 0.1
  adversarial_form: least_squares
  feature: 0
optimizer:
  name: muon
  learning_rate: 3.5e-3
  discriminator_learning_rate: 4.0e-3
  weight_decay: 0.1
  average_decay: 0.995
  betas: [0.9, 0.99]
  warmup_steps: 50
  final_share: 0.02
train:
  freeze: encoder
  stored_hours: 5
  steps: 10500
  batch_size: 36
  checkpoint_every: 2500
  validate_every: 2500
