"""Time, memory and launch counts. `make bench` runs them."""
