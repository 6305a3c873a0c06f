"""The named store, and the files that fill it."""
