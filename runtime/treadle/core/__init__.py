"""Layouts, jobs, the process, options, and small functions that every layer uses."""
