"""The command line. Heavy imports wait until they are needed, so that help and typing errors are quick."""

import errno
import sys
from pkgutil import resolve_name

from rl_data.settings import RunError, SettingError

_MODULES = {"eval": "saved", "check": "check", "inspect": "inspect", "export": "export", "report": "report"}
# No traceback helps with these, whoever was writing.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


def main() -> None:
    """Run the command in `sys.argv`."""
    name, *argv = sys.argv[1:] or [""]
    try:
        if name in _MODULES:
            resolve_name(f"rl_data.cli.{_MODULES[name]}:{name}_command")(argv)
        else:
            resolve_name("rl_data.cli.app:train_command")(sys.argv[1:])
    except (SettingError, RunError) as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno not in (*_NO_ROOM, *_NO_ACCESS):
            raise
        way_out = "Make room, then go on with resume=" if error.errno in _NO_ROOM else "Choose another place"
        sys.exit(f"Error: {error}. {way_out}")
    except KeyboardInterrupt:
        sys.exit(130)
