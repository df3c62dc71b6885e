"""A buffer pickles as its constructor's arguments and its `state_dict`, so that a pickle names no internal class."""

import copy
import inspect
from typing import Any, Self

from rl_data.formats import FORMAT_VERSION, VERSION_KEY, check_version
from rl_data.migrations import pickles
from rl_data.protocols import State

# Attributes that a run sets. They are pickled too, because neither the arguments nor the state hold them.
_SET_BY_A_RUN = {
    "demos_stand_in",
    "resumed_from",
    "shares_state",
    "_run_accelerator",
    "_planned_steps",
    "_run_directory",
    "_auto_on_device",
}


class PicklesByState:
    """The base class of `Buffer`. As usual, unpickling restores a subclass's attributes and skips its constructor."""

    def __getstate__(self: Any) -> State:
        built_in = _built_in_class(self)
        bases = [base for base in built_in.__mro__ if issubclass(base, PicklesByState)]
        parameters = [name for base in bases for name in inspect.signature(base).parameters if name != "options"]
        arguments = {name: getattr(self, "serve_steps" if name == "steps" else name) for name in parameters}
        if self.storage == "device" and all(store.on_host for store in self._stores()):
            arguments["storage"] = "ram"  # No run has chosen the device yet, and unpickling must not choose one.
        internal = set(dir(built_in(**arguments))) - _SET_BY_A_RUN
        attributes = {name: value for name, value in vars(self).items() if name not in internal}
        attributes |= {"storage": self.storage, "device": self.device}
        whole = copy.copy(self)
        whole.demos_stand_in = None
        if self.storage == "memmap":  # Its state would only refer to the file, which keeps changing.
            vars(whole).update(storage="ram")
            whole._relocate()
        return {
            VERSION_KEY: FORMAT_VERSION,
            "arguments": arguments,
            "draws": {} if self.on_policy else self._requirements.draws,
            "state": built_in.state_dict(whole) | {"samplers": None},  # The sampler objects are pickled.
            "attributes": attributes,
        }

    def __setstate__(self: Any, pickled: State) -> None:
        pickled = pickled if VERSION_KEY in pickled else pickles.upgrade(pickled)
        check_version(pickled[VERSION_KEY])
        built_in = _built_in_class(self)
        arguments = pickled["arguments"]
        # The constructor would take a `device` to mean storage=device.
        built_in.__init__(self, **arguments | ({} if arguments["storage"] == "device" else {"device": None}))
        storage = pickled["attributes"].pop("storage", self.storage)
        vars(self).update(pickled["attributes"])
        if pickled["draws"]:
            self.set_draws(pickled["draws"])
        built_in.load_state_dict(self, pickled["state"])
        vars(self).update(storage=storage)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copies the attributes directly, so that steps on a device do not pass through host memory."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _built_in_class(buffer: object) -> Any:
    """The one of the four built-in buffer classes that `buffer` is an instance of."""
    return next(base for base in reversed(type(buffer).__mro__) if "kind" in vars(base))
