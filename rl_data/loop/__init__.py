"""The loop: collect a round of steps, then serve its batches. It knows nothing of Lightning."""
