# What `--init` takes for an EnCodec, and for a family of your own. It is sized for one accelerator.
#   codec train --init facebook/encodec_24khz --data /path/to/audio
# Estimated at an hour on one H100 (see docs/reference/performance.md). It has not been run to the end.
quantizer:
  decay: 0.999
  replace_below: 0  # Codes that the new data does not use still serve the old.
  dropout_by_example: true
discriminator:
  start_step: 2001
  warmup_steps: 3000
optimizer:
  learning_rate: 2.0e-5
  encoder_rate_share: 0.1
  betas: [0.9, 0.99]
  warmup_steps: 100
  final_share: 0.1
  clip_norm: 1
train:
  steps: 20000
  batch_size: 32
  log_every: 50
  checkpoint_every: 1000
  validate_every: 1000
