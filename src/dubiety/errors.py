"""Refusals. Each is a `DubietyError` and also the built-in exception that fits."""


class DubietyError(Exception):
    """Base of every error that dubiety raises on purpose."""


class InputError(DubietyError, ValueError):
    """Data, an option or a file's content cannot be used."""


class InputTypeError(InputError, TypeError):
    """An argument is the wrong kind of object."""


class FileError(DubietyError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class BudgetError(DubietyError, MemoryError):
    """The job would not fit in the memory budget."""


class NumericalError(DubietyError, FloatingPointError):
    """A computation left the range of finite numbers."""


class RankError(DubietyError, ConnectionError):
    """Another process of a distributed fit has stopped."""


class UndefinedError(DubietyError, AttributeError):
    """The method that was fitted does not define this quantity."""


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse an option that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_positive(name: str, value: float, above: float = 0) -> None:
    """Refuse an option that is not a finite number greater than `above`."""
    if not hasattr(value, "__float__") or not above < value < float("inf"):
        raise InputError(f"{name} must be a finite number above {above}, not {value!r}.")


class SamplingWarning(UserWarning):
    """A sampler's run cannot be trusted."""


def require_level(level: float, name: str = "level") -> None:
    """Refuse a probability for an interval that is not strictly between 0 and 1."""
    if not 0 < level < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, such as 0.9; got {level}.")


class CollapseWarning(UserWarning):
    """A setting has made a fit ignore much of its data."""
