# A small streamable EnCodec that learns in minutes on a laptop's CPU. It has no discriminator.
#   codec train demo
# It takes 2 to 5 minutes on two cores. At 6.4 kbps it ends with a validation SI-SNR of 2.5 dB and a mel distance of 0.61.
model:
  sample_rate: 16000
  norm: none
  padding: zero
  shortcut: identity
  filters: 8
  strides: [2, 4, 4, 5]
  lstm_layers: 0
  latent_dim: 32
  codebooks: 8
  codebook_size: 256
  bandwidths: [1.6, 3.2, 6.4]
data:
  clip_seconds: 0.2
  speed: [0.79, 1.27]
  flip_sign: true
  gain_db: [-14, 3]
  threads: 1
quantizer:
  kmeans_frames: 4096
discriminator:
  start_step: null
loss:
  waveform: 1
  mel: 3
  commitment: 0.05  # At 1, the encoder spends this short run on pleasing the quantizer.
  mel_windows: [64, 256, 1024]
optimizer:
  name: muon
  learning_rate: 2.0e-3
  betas: [0.8, 0.99]
  warmup_steps: 20
  final_share: 0.05
train:
  steps: 2000
  batch_size: 8
  log_every: 50
  checkpoint_every: 500
  validate_every: 500
