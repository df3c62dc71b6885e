"""Speed, memory and learning checks. `docs/performance.md` has their method and results."""
