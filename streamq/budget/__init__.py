"""Resolves --size and --bpw to a plain recipe. docs/reference/budgets.md is its manual."""
