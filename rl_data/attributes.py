"""Makes assigning to a constructor's argument, as in `buffer.capacity = 5`, either take effect or raise."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from rl_data.settings import SettingError

Class = TypeVar("Class", bound=type)
Item = TypeVar("Item")
Change = Callable[[Any, str, Any], Any]  # From the object, the argument's name and a new value, to the value to store.
_BUILT = "_is_built"


def guard_arguments(*changeable: str, change: Change | None = None) -> Callable[[Class], Class]:
    """A class decorator: each constructor argument is an attribute, which is read-only once the constructor returns.

    An argument that the class defines as a property is left to that property. The class's own code can bypass the
    guard with `vars(self).update(...)`.

    Args:
        changeable: the arguments that may still be assigned, because the class reads them at each use.
        change: checks and applies such an assignment. By default the constructor checks it, on a throwaway object.
    """

    def decorate(cls: Class) -> Class:
        defaults = argument_defaults(cls)
        guarded = [name for name in defaults if not isinstance(getattr(cls, name, None), property)]
        construct = cls.__init__  # type: ignore[misc]

        def check_by_constructor(instance: Any, name: str, value: Any) -> Any:
            return getattr(cls(**{each: getattr(instance, each) for each in defaults} | {name: value}), name)

        @functools.wraps(construct)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            vars(self).update({name: given[name] for name in guarded}, **{_BUILT: False})
            construct(self, *args, **kwargs)
            vars(self)[_BUILT] = True

        cls.__init__ = __init__  # type: ignore[misc]
        for name in guarded:
            setattr(cls, name, _Guard(name, (change or check_by_constructor) if name in changeable else None))
        return cls

    return decorate


def argument_defaults(cls: type) -> dict[str, Any]:
    """Each constructor argument's default, in order. `**options` is followed into the base classes."""
    defaults: dict[str, Any] = {}
    for base in (base for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        for parameter in parameters:
            if parameter.kind is not parameter.VAR_KEYWORD:
                defaults.setdefault(parameter.name, parameter.default)
        if not parameters or parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            break
    return defaults


class ReadOnlyMapping(Mapping[str, Item]):
    """A copy of `items` that cannot be assigned to. Unlike `MappingProxyType`, it can be pickled."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Item:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class _Guard:
    """Intercepts assignments to one attribute. It has no `__get__`, so reading the attribute runs no Python code."""

    def __init__(self, name: str, change: Change | None) -> None:
        self.name = name
        self.change = change

    def __set__(self, instance: object, value: Any) -> None:
        attributes = vars(instance)
        if attributes.get(_BUILT) and not _is_same(attributes[self.name], value):
            if self.change is None:
                kind = type(instance).__name__
                raise SettingError(f"{kind}.{self.name} cannot change once it is built: pass it to a new {kind}(...)")
            value = self.change(instance, self.name, value)
        attributes[self.name] = value


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(new) in (int, float, str) and isinstance(old, (int, float, str)) and old == new)
