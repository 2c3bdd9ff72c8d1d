"""Writing repros: each writer makes a `Script`, and that is rendered once."""
