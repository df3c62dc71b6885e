"""Where steps are stored: one ring buffer, in RAM, in a file or on a device."""
