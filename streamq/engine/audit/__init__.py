"""Looks at sources and outputs: status, inspection, verification and repair."""
