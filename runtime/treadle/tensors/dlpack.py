"""DLPack capsules: reading their headers, and sharing host memory through them.

NumPy makes and consumes the capsules, but not every version takes bfloat16. Such data passes
through NumPy as uint16, and only the capsule's type code is changed.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle_interfaces import DataType

_VERSIONED_NAME, _LEGACY_NAME = b"dltensor_versioned", b"dltensor"
_UINT, _BFLOAT = 1, 4  # Values of `DLDataTypeCode`.

_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Description(ctypes.Structure):
    """`DLTensor`, as far as its data type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class Header(ctypes.Structure):
    """The start of `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", _Description),
    )


def header(capsule: Any) -> Header | None:
    """The capsule's own header, not a copy. Capsules from before DLPack 1.0 have none."""
    if not _has_name(capsule, _VERSIONED_NAME):
        return None
    return Header.from_address(_address(capsule, _VERSIONED_NAME))


def _description(capsule: Any) -> _Description:
    if (versioned := header(capsule)) is None:
        return _Description.from_address(_address(capsule, _LEGACY_NAME))
    if versioned.major_version != 1:  # Another major version may arrange its fields differently.
        raise BufferError(f"DLPack {versioned.major_version} is not supported")
    description: _Description = versioned.description
    return description


def to_capsule(array: NDArray[Any], dtype: DataType, **options: Any) -> Any:
    """`array.__dlpack__`, for every dtype."""
    if dtype is not DataType.BFLOAT16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _description(capsule).type_code = _BFLOAT
    return capsule


class _BfloatAsUint:
    """A producer that passes on another's capsule, with bfloat16 relabelled as uint16."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.relabelled: _Description | None = None

    def __dlpack__(self, **options: Any) -> Any:
        # Kept, so that the description stays in memory even if NumPy refuses the capsule.
        self._capsule = self._source.__dlpack__(**options)
        description = _description(self._capsule)
        if (description.type_code, description.bits) == (_BFLOAT, 16):
            description.type_code = _UINT
            self.relabelled = description
        return self._capsule


def to_array(source: Any) -> NDArray[Any]:
    """`np.from_dlpack`, for every dtype."""
    producer = _BfloatAsUint(source)
    try:
        array = np.from_dlpack(producer)
    finally:
        if producer.relabelled is not None:  # The source may give one description to everyone.
            producer.relabelled.type_code = _BFLOAT
    return array if producer.relabelled is None else array.view(DataType.BFLOAT16.numpy)
