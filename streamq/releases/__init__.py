"""Several outputs of one model, with their evidence, in the folders that become Hub repositories."""
