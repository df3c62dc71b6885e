"""A buffer pickles as its constructor's arguments and its `state_dict`, so that a pickle names no internal class."""

import copy
import inspect
from typing import Any, Self

from rl_data.formats import FORMAT_VERSION, VERSION_KEY, check_version
from rl_data.migrations import pickles
from rl_data.protocols import State

# What a run has told the buffer, which neither its arguments nor its state hold.
_FROM_A_RUN = {
    "demos_stand_in",
    "resumed_from",
    "shares_state",
    "_offered",
    "_planned",
    "_run_directory",
    "_took_offer",
}


class PicklesByState:
    """The base of `Buffer`. As is usual, unpickling calls no subclass's constructor, and restores its attributes."""

    def __getstate__(self: Any) -> State:
        ours = _our_class(self)
        bases = [base for base in ours.__mro__ if issubclass(base, PicklesByState)]
        parameters = [name for base in bases for name in inspect.signature(base).parameters if name != "options"]
        arguments = {name: getattr(self, "serve_steps" if name == "steps" else name) for name in parameters}
        internal = set(dir(ours(**arguments))) - _FROM_A_RUN
        attributes = {name: value for name, value in vars(self).items() if name not in internal}
        if self.storage == "device" and all(store.on_host for store in self._stores()):
            arguments["storage"], attributes["storage"] = "ram", "device"  # No run has chosen the device yet.
        whole = copy.copy(self)
        whole.demos_stand_in = None
        if self.storage == "memmap":  # Its state would only name the file, which goes on changing.
            whole.storage = "ram"
            whole._settle()
        return {
            VERSION_KEY: FORMAT_VERSION,
            "arguments": arguments,
            "draws": {} if self.on_policy else self._needs.draws,
            "state": ours.state_dict(whole) | {"samplers": None},  # They come along as they are.
            "attributes": attributes,
        }

    def __setstate__(self: Any, pickled: State) -> None:
        pickled = pickled if VERSION_KEY in pickled else pickles.upgrade(pickled)
        check_version(pickled[VERSION_KEY])
        ours = _our_class(self)
        ours.__init__(self, **pickled["arguments"])
        storage = pickled["attributes"].pop("storage", self.storage)
        vars(self).update(pickled["attributes"])
        if pickled["draws"]:
            self.set_draws(pickled["draws"])
        ours.load_state_dict(self, pickled["state"])
        self.storage = storage

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Without the way through the host's memory that a state takes."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _our_class(buffer: object) -> Any:
    """The one of the four that it is, or derives from."""
    return next(base for base in reversed(type(buffer).__mro__) if "kind" in vars(base))
