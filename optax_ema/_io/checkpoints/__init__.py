"""What lies on disk: Orbax, safetensors, and how checkpoints are found and written."""
