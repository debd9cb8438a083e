"""How much each column of each weight matters: estimated, calibrated, or read from an imatrix."""
