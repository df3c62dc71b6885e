"""Gives one object a method for the length of a Trainer's call."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(borrower: object, name: str, method: object) -> Iterator[None]:
    """Meanwhile `borrower` has `method` under `name`. Its class is not touched."""
    attributes = vars(borrower)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)
