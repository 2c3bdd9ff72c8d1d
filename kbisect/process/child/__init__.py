"""The child's side: become a template, or do one job and report how it went."""
