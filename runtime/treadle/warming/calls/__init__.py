"""One file for each group of ops. A new file is found without being listed anywhere.

A function here asks `choose` for every size, dtype and setting that could matter to any planner,
and returns the call. `rows.py` has short examples.
"""
