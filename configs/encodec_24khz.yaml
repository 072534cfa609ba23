# Meta's streamable 24 kHz mono model, with AudioCraft's recipe.
#   codec train encodec_24khz --data /path/to/audio
# Estimated at 3 hours on 8 H100s (see docs/reference/performance.md). It has not been run to the end.
data:
  gain_db: [-10, 6]
  mix: [0.24, 0.12]
