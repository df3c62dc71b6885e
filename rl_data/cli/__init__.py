"""The command line. Slow imports wait until they are needed, so that help and typing errors come quickly."""

import errno
import sys
from pkgutil import resolve_name

from rl_data.cli.parsers import PARSERS
from rl_data.settings import RunError, SettingError

_MODULES = {"eval": "evaluate", "export": "export", "inspect": "inspect", "report": "report"}
# Errors of the file system, for which a traceback would not help.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


def main() -> None:
    """Run the command in `sys.argv`. A user's mistake ends it with one line, and any other error with a traceback."""
    try:
        dispatch(sys.argv[1:])
    except (SettingError, RunError) as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno not in (*_NO_ROOM, *_NO_ACCESS):
            raise
        advice = "Make room, then go on with resume=" if error.errno in _NO_ROOM else "Choose another place"
        sys.exit(f"Error: {error}. {advice}")
    except KeyboardInterrupt:
        sys.exit(130)


def dispatch(argv: list[str]) -> None:
    """Run the subcommand that `argv` begins with. With none, train."""
    name, *rest = argv or [""]
    if name in PARSERS:
        args = PARSERS[name]().parse_intermixed_args(rest)
        if "run" in args:
            print(f"Opening {args.run}", flush=True)  # The imports that follow take seconds.
        resolve_name(f"rl_data.cli.{_MODULES[name]}:{name}_command")(args)
    elif name == "check":
        resolve_name("rl_data.cli.check:check_command")(rest)
    else:
        resolve_name("rl_data.cli.app:train_command")(argv)
