"""Ways of reading the store."""

from rl_data.migrations import pickles

pickles.stand_in_for_retired_classes()  # A pickle names its buffer's class first, and so imports this.
