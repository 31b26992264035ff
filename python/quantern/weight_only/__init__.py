"""16-bit activations with 4-bit or 8-bit weights. docs/weight-only.md has the contracts."""
