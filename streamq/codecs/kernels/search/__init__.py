"""Kernels that find scales with less weighted error than those of plain rounding.

A tile holds one group in each vector lane, so no sum depends on the CPU or on another group.
"""
