"""A hunt's saved state: the pickle, the journal and the lock."""
