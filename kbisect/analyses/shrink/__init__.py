"""A finding's smallest sizes, its smallest call, and that call as a script."""
