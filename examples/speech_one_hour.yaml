# speech_quick, grown to what one CPU core trains in an hour. docs/speech-run.md has the command and the results.
extends: speech_quick
model:
  width: 320
  encoder_blocks: 2
  decoder_blocks: 2
data:
  clip_seconds: 0.72
  valid_clips: 32
quantizer:
  kmeans_frames: 8192
  decay: 0.98
  dropout_share: 0.375
  skip_share: 0.15
optimizer:
  learning_rate: 6.0e-3
  weight_decay: 0.1
  warmup_steps: 50
  average_decay: 0.99
train:
  steps: 4400
  batch_size: 32
  checkpoint_every: 400
  validate_every: 400
