# Kyutai's Mimi: 24 kHz mono speech at 12.5 frames a second, with 32 codebooks of 2,048. It streams.
#   codec train mimi --data /path/to/speech
# The recipe is Mimi-style, since the paper omits some settings; docs/reference/families.md lists them. Its batch
# needs many accelerators. On one, add train.batch_size=8 data.clip_seconds=4.
# Estimated at 26 days on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
model:
  family: mimi
  norm: weight
data:
  clip_seconds: 12
  valid_clip_seconds: 12
quantizer:
  dropout_to: any_count
  skip_share: 0.5
distillation:
  teacher: facebook/wav2vec2-base-960h
optimizer:
  learning_rate: 8.0e-4
  weight_decay: 0.05
  weight_decay_blocks: ["*/transformer_*"]
train:
  steps: 4000000
  batch_size: 128
