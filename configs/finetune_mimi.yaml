# What `--init` takes for a Mimi. docs/reference/quality.md has the trials behind it.
#   codec train --init kyutai/mimi --data /path/to/audio
# It is sized for one accelerator. On a CPU, add train.batch_size=2 data.clip_seconds=2.
# Estimated at an hour on one H100 (see docs/reference/performance.md). It has not been run to the end.
# 600 steps of that CPU batch on music took 34 minutes, and raised SI-SNR at 1.1 kbps by 1.4 dB.
extends: finetune_encodec
model:
  family: mimi
data:
  clip_seconds: 4
  valid_clips: 32
quantizer:
  decay: 0.9999  # A batch has few frames for each of the 2,048 codes.
  kmeans_frames: 0
  dropout_to: any_count
  semantic_commitment: 0  # Its errors are many times the acoustic codebooks', and their pull would collapse it.
loss:
  waveform: 0
  mel_windows: [64, 128, 256, 512, 1024, 2048]
  mel_excess: 4
  extra:
    - {kind: correlation, weight: 1.2}
  commitment: 300  # Much less lets the latents grow away from the codebooks, and much more shrinks them.
train:
  batch_size: 16
