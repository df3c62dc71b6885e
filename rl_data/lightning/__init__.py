"""All that knows the Trainer."""
