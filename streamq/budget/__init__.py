"""Resolves --size and --bpw to a plain recipe. docs/budgets.md is its manual."""
