"""An exception for each sort of failure. Where Python has one for the same thing, it is a base too."""


class KetchError(Exception):
    """Any failure of Ketch's."""


class FileError(KetchError, OSError):
    """A file cannot be read or written."""


class InvalidModelError(KetchError):
    """The model is damaged, breaks ONNX's rules, or cannot take inputs of these shapes."""


class UnsupportedError(KetchError, NotImplementedError):
    """The model may be right, but Ketch cannot run it."""


class InvalidInputError(KetchError, ValueError):
    """An input or an option is wrong."""


class UnavailableError(KetchError):
    """A GPU, a driver, a compiler or a package is missing."""


class OutOfMemoryError(KetchError, MemoryError):
    """There is not enough memory, on the host or on the device."""


class DeviceError(KetchError):
    """The device or its driver failed."""


class DeviceLostError(DeviceError):
    """The device has failed, and this process cannot use it again."""


class DeadlineError(KetchError, TimeoutError):
    """A run took longer than its session's timeout."""
