"""Runs samples on a Dask cluster. These modules import `distributed`, so only `--cluster` imports them."""
