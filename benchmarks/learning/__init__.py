"""What the reference agents learn: `make learn` and `make reproduce`."""
