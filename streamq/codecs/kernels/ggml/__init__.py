"""Kernels of ggml's block types.

They work on tiles of 16 blocks, transposed so that each vector lane holds a different block. A
search is then plain arithmetic on rows, with no sum across lanes. Sizes, bit layouts and search
plans are arguments, so one compiled kernel serves every type of a family.
"""
