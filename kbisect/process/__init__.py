"""The parent's side: start, watch, time out and kill workers."""
