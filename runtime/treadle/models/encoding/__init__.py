"""Encoders, which embed, rerank and classify text.

A family's network (`network.py`, `layers.py`) gives a state for each token. The
sentence-transformers files (`files.py`) say which steps (`pooling.py`, `steps.py`) turn those into
a vector, and `pipeline.py` puts the two together. `encoder.py` serves the result: it tokenizes
(`inputs.py`), and runs the texts of all its callers in passes (`passes.py`, `packing.py`).
"""
