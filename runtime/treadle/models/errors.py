"""The error of a model that cannot be run as its files describe it."""

from treadle import TreadleError


class ModelError(TreadleError, ValueError):
    """A model's files are damaged or incomplete, or ask for something that is not implemented."""
