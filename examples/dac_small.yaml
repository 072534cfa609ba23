# DAC and its recipe, cut down for one CPU core, where a step takes about a second.
#   codec train examples/dac_small.yaml --data /path/to/speech
extends: dac_16khz
model:
  filters: 8
  decoder_width: 128
  latent_dim: 64
  codebooks: 8
  codebook_size: 256
  bandwidths: [0.8, 1.6, 3.2]
data:
  valid_clips: 16
  threads: 1
discriminator:
  extra:
    - {kind: period, period: 2, widths: [8, 16, 32, 64, 64]}
    - {kind: period, period: 3, widths: [8, 16, 32, 64, 64]}
    - {kind: banded, window: 512, filters: 8}
optimizer:
  name: muon  # At a rate this high, Adam collapses the codebooks.
  learning_rate: 3.0e-3
  discriminator_learning_rate: 3.0e-4
  warmup_steps: 20
  final_share: 0.1
train:
  steps: 600
  batch_size: 6
  log_every: 50
  checkpoint_every: 200
  validate_every: 200
