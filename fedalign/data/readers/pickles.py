"""Read a pickle of plain arrays without calling anything that it names, not even NumPy's own unpickling code."""

import io
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.errors import InputError


class _DType:
    """Stands in for `numpy.dtype`, whose own state could describe an array of object pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, and only plain arrays are read")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for `numpy.ndarray` and `_reconstruct`."""

    def __init__(self, *_: object) -> None:
        self.array: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, content = state[-4:]
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: Any, dtype: _DType, shape: Any, order: Any, axes: Any = None) -> NDArray[Any]:
    # Python 2's byte strings arrive as Latin-1 text.
    values = np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, dtype.dtype)
    return values.reshape(shape, order=order) if axes is None else values.reshape(shape).transpose(axes)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can set attributes on whatever it is given.
        match module.replace("._core", ".core"), name:
            case ("numpy.core.multiarray", "_reconstruct") | ("numpy", "ndarray"):
                return lambda *_: _Array()
            case "numpy", "dtype":
                return lambda *arguments: _DType(*arguments)
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, content: _from_buffer(content, dtype, (), "C").item()
            case "_codecs", "encode":
                return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain arrays are read")


def load_plain(content: bytes, origin: str) -> dict[str, Any]:
    """A pickled dictionary from Python 2 or 3, with text keys."""
    try:
        loaded = _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
    except Exception as error:  # damaged pickles fail in many ways
        raise InputError(f"{origin} is damaged, cut short or unsafe: {str(error) or type(error).__name__}") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{origin} should hold a dictionary, not {type(loaded).__name__}")
    return {as_text(key): value.array if isinstance(value, _Array) else value for key, value in loaded.items()}


def as_text(value: object) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
