"""Single calls of a swapped function: shadow runs, capturing and reshaping a failing call, and its repro."""
