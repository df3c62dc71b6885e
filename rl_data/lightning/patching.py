"""Temporarily sets an attribute of one object."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(target: object, name: str, value: object) -> Iterator[None]:
    """Within the context, `target` has `value` as its attribute `name`. Its class is not changed."""
    attributes = vars(target)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)
