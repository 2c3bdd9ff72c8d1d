"""What a trial runs. Each folder has a parent's half, which never imports torch, and a child's half."""
