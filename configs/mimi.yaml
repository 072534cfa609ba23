# Kyutai's Mimi: 24 kHz mono speech at 12.5 frames a second, with 32 codebooks of 2,048. It streams.
#   codec train mimi --data /path/to/speech
model:
  family: mimi
  norm: weight
