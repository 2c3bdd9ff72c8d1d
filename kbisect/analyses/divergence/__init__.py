"""At which step, in which module and in which pass a run first parts from the reference."""
