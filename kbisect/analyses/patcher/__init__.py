"""Whether a patch function fails with none of its pieces bound."""
