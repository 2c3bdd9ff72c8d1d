"""Where in torch.compile a failure arises: its stage, its decision, and the smallest graph that shows it."""
