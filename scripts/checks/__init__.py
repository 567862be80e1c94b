"""What scripts/test and scripts/gpu-check are made of."""
