"""A run that has a folder of its own: its files, checkpoints, signals and progress bar."""
