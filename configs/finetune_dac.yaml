# What `--init` takes for a DAC of any sample rate. It has Descript's losses, and is sized for one accelerator.
#   codec train --init descript/dac_44khz --data /path/to/audio
# Estimated at an hour on one H100 (see docs/reference/performance.md). It has not been run to the end.
extends: dac_44khz
data:
  clip_seconds: 0.76
discriminator:
  start_step: 2001
  warmup_steps: 3000
optimizer:
  learning_rate: 2.0e-5
  encoder_rate_share: 0.1
  betas: [0.9, 0.99]
  warmup_steps: 100
  final_share: 0.1
  rate_decay: 1
  weight_decay: 0
  average_decay: 0.99
train:
  steps: 20000
  batch_size: 16
  log_every: 50
  checkpoint_every: 1000
  validate_every: 1000
