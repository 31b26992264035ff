"""`quantern bench`: times the ops beside their peers. docs/benchmarks.md has the method."""
