"""Kernels that replace the scales of plain rounding with those of less weighted error.

A tile holds one group in each vector lane, so no sum depends on the CPU or on another group.
"""
