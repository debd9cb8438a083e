"""Runs plans on Dask, and keeps the journal and the manifest."""
