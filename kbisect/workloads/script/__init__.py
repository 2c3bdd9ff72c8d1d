"""Any command, as it stands."""
