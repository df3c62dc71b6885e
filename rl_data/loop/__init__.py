"""The parts of `RLDataModule` that deal with Lightning, ranks and time."""
