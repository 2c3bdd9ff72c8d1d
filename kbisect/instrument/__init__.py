"""Code that runs beside the user's: in a worker, or inside any Python process that a command starts.

That Python may be another one, without kbisect or its dependencies. So this package uses the standard library alone,
imports its own modules relatively, and never imports torch before the user does.
"""
