"""The `simulacrum` command: one module for each subcommand, and `common.py` for the options that they share.

Start with `validate.py`, the shortest. A subcommand imports torch only when it runs, so that `--help` is instant.
"""

import sys

import typer

from simulacrum.cli import autotune, bench, kernel, new, train, validate, watch
from simulacrum.cli.common import error_message

app = typer.Typer(
    help="Reinforcement-learning environments as fused, bit-exact kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long option names short at 80 columns.
)
for command in (train.train, watch.watch, bench.bench, autotune.autotune, validate.validate, new.new, kernel.kernel):
    summary = (command.__doc__ or "").partition("\n")[0]  # Left to itself, typer would cut it short.
    epilog = train.game_defaults_help() if command is train.train else None
    app.command(short_help=summary, epilog=epilog)(command)


def main() -> None:
    try:
        app(prog_name="simulacrum")
    except Exception as error:
        sys.exit(error_message(error))
