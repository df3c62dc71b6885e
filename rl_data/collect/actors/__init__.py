"""`actors=N`: collection in Ray actors. Only `cluster` and `actor_pool` import Ray, and only when a run starts."""
