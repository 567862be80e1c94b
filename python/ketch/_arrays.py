"""Makes an input that Ketch can read out of whatever a caller gives."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketch._errors import InvalidInputError


def convert(name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A row-major array of a type. Floats are rounded with a warning; anything else must fit exactly."""
    is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    try:
        array = (
            np.from_dlpack(value.detach() if hasattr(value, "detach") else value) if is_tensor else np.asarray(value)
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInputError(f"input {name!r} cannot be read as an array: {error}") from error
    if array.dtype.newbyteorder("=") == dtype or array.dtype == dtype:
        return np.asarray(array, dtype, order="C")
    if array.dtype.kind in "cOSUmM" or array.dtype.names:
        raise InvalidInputError(f"input {name!r} must be {dtype}, but is {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        is_rounding = "float" in array.dtype.name and "float" in dtype.name
        if not is_rounding and not (
            np.array_equal(converted, array) and np.array_equal(converted.astype(array.dtype), array)
        ):
            raise InvalidInputError(f"input {name!r} must be {dtype}, which cannot hold the {array.dtype} values given")
    # Python's own numbers and lists have no type to depart from.
    if hasattr(value, "dtype"):
        warnings.warn(f"input {name!r} is converted from {array.dtype} to {dtype}", stacklevel=3)
    return converted
