"""The `simulacrum` command. Each subcommand imports torch only when it runs, so that `--help` is instant."""

import sys

import typer

from simulacrum.cli import bench, train
from simulacrum.cli.common import explain

app = typer.Typer(
    help="Reinforcement-learning environments as fused, bit-exact kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command()(bench.bench)


def main() -> None:
    try:
        app(prog_name="simulacrum")
    except Exception as error:
        sys.exit(explain(error))
