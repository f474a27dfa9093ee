"""The `vktrace` command.

Each subcommand is a module with `add_arguments(parser)` and `run(options)`, which returns the exit status.
The first line of its docstring is its help.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from vktrace.cli import calibrate, info, profile, run, show
from vktrace.core.errors import VktraceError

__all__ = ["main"]

_SUBCOMMANDS = {"info": info, "calibrate": calibrate, "run": run, "show": show, "profile": profile}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    parser = argparse.ArgumentParser(prog="vktrace", description="JAX's way of working, on any Vulkan GPU.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _SUBCOMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(arguments)
    try:
        return _SUBCOMMANDS[options.command].run(options)
    except VktraceError as error:
        # The line that a usage error blames would be the launcher's, so only the message is shown.
        print(f"vktrace: {error.args[0]}", file=sys.stderr)
        if hint := getattr(error, "hint", None):
            print(f"Hint: {hint}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ModuleNotFoundError) as error:
        print(f"vktrace: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
