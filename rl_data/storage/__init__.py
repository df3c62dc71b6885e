"""Steps at rest: one ring, held in RAM, in a file or on a device."""
