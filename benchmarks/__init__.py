"""Speed, memory and learning checks. `docs/reference/performance.md` has their method and results."""
