"""For a compile failure that needs no change: at which stage it starts, and in which submodule."""
