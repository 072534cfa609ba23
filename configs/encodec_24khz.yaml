# Meta's streamable 24 kHz mono model, with AudioCraft's recipe.
#   codec train encodec_24khz --data /path/to/audio
# A full run is days of work for 8 accelerators.
data:
  gain_db: [-10, 6]
  mix: [0.24, 0.12]
