"""Several outputs of one model, with their evidence, in folders that become Hub repositories."""
