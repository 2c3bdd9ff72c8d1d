"""Running a finding again under compute-sanitizer."""
