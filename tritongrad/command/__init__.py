"""The `tritongrad` command. It exits with 0, with 1 if it failed, or with 2 if it was misused."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

import tritongrad
from tritongrad.command import check, compare, explain, opt
from tritongrad.command.errors import CommandError
from tritongrad.runtime import cache


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tritongrad", description=tritongrad.__doc__)
    parser.add_argument("--version", action="version", version=tritongrad.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    modules = {"compare": compare, "explain": explain, "opt": opt, "check": check}
    for name, module in modules.items():
        description = module.__doc__ or name
        parsers[name] = commands.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parsers[name].set_defaults(run=module.run)
    compare.add_options(parsers["compare"])
    explain.add_options(parsers["explain"])
    opt.add_options(parsers["opt"])
    caching = commands.add_parser("cache", help="Manage the cache of generated code.")
    actions = caching.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("clear", help="Delete its entries.").set_defaults(run=_clear_cache)

    # Subcommands rule out `parse_intermixed_args`, which would let options stand anywhere.
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in parsers:
        options = parsers[name].parse_intermixed_args(rest)
    else:
        options = parser.parse_args([name, *rest])
    if isinstance(sys.stdout, io.TextIOWrapper):  # IR text is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        options.run(options)
        sys.stdout.flush()
    except CommandError as error:
        print(f"tritongrad: {error}", file=sys.stderr)
        return error.status
    except BrokenPipeError:  # as under `| head`. Python would flush, and fail, once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _clear_cache(options: argparse.Namespace) -> None:
    count = cache.clear()
    print(f"Deleted {count} {'entry' if count == 1 else 'entries'} from {cache.directory()}")
