"""Calibrating, evaluating and tuning with real forward passes. The only torch import."""
