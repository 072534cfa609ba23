"""The spectral family, with its layers and their ONNX forms."""
