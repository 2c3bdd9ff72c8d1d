"""Judging tensors and timings. The process that draws the screen imports only `limits` from here."""
