"""Ways of reading the store."""
