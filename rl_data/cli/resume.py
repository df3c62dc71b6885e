"""`resume=` starts from the checkpoint's own settings; the command line changes them."""

from pathlib import Path
from typing import Any

from rl_data.cli.arguments import Command, composer, key_of, quoted
from rl_data.cli.config import flatten, to_plain
from rl_data.cli.saved import RUN_KEY, read_run
from rl_data.formats import check_same
from rl_data.lightning.checkpoint import find_state

_FIXED_GROUPS = ("buffer", "agent", "env", "sampler")


def carry_on(command: Command) -> dict[str, Any]:
    """Put the saved overrides into `command`. Gives the saved values of keys whose defaults have changed since."""
    path, checkpoint = read_run(Path(command.value_of("resume")), "last.ckpt")
    find_state(checkpoint)
    run, typed = checkpoint[RUN_KEY], {key_of(override) for override in command.overrides}
    chosen = {group: command.value_of(group) for group in _FIXED_GROUPS if group in typed}
    check_same({group: run["choices"].get(group) for group in chosen}, chosen)
    command.config_dir = command.config_dir or run["config_dir"]
    with composer(command.config_dir) as compose:
        today = flatten(to_plain(compose(run["overrides"])))
    command.overrides = [
        *(override for override in run["overrides"] if key_of(override) not in typed),
        *(override for override in command.overrides if key_of(override) != "resume"),
        f"resume={quoted(path)}",
    ]
    if "hydra.run.dir" not in typed and path.parent.name == "checkpoints":
        # Hydra would rewrite its own files there before any check has run.
        command.overrides += [f"hydra.run.dir={quoted(path.parents[1])}", "hydra.output_subdir=null"]
    return {
        key: value
        for key, value in flatten(run["config"]).items()
        if today.get(key) != value and not any(f"{key}.".startswith(f"{name}.") for name in (*typed, "weights"))
    }
