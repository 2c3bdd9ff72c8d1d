"""The workload that runs any command as it stands."""
