"""AutoRound's method: signed-gradient descent on rounding and clipping, block by block."""
