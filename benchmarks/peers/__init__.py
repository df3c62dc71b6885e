"""Runs of other libraries, and of rl_data with the same settings, for the comparisons."""
