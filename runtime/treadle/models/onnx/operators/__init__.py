"""A function for each ONNX operator, by the rules of `contract.py`. Importing registers them."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
