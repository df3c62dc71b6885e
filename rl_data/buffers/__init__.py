"""The buffers. Each one is a way of reading the steps in a store."""

from rl_data.migrations import pickles

pickles.stand_in_for_retired_classes()  # Unpickling any buffer imports this package first.
