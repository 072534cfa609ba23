"""What all lists of audio share: their text, their cells, and the way from their entries to recordings."""
