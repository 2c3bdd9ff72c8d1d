"""From declared or typed changes to the things that a trial switches on. In workers only."""
