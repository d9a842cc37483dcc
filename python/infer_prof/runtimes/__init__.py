"""Everything that can run a model, behind the one protocol of `protocol.py`."""
