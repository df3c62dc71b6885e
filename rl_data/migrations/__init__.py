"""All that knows what earlier releases stored. It gives today's states, so that no other code has to."""
