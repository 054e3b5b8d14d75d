"""The command line. Each command is a module that parses, calls and prints, loaded only when it is used."""

import errno
import importlib
import signal
from collections.abc import Sequence

import click

from builder import __version__, progress
from builder.errors import FULL_DISK_ADVICE, BuildImagesError, EnvironmentFault, did_you_mean

COMMANDS = {
    "init": "Write a starting matrix.toml",
    "plan": "Say which cell runs on which pool, and why",
    "lock": "Pin each cell's wheels and base",
    "build": "Assemble the cells into images",
    "audit": "Predict an image's failures from its files",
    "strip": "Remove cuda-compat from an image",
    "test": "Run the self-test in an image and write evidence",
    "publish": "Tag the images whose evidence passes the gate",
    "release": "Lock, build, audit, test and publish",
    "verify": "Say what a published image was tested on",
    "diff": "List what changed since the published image",
    "deploy": "Print a Kubernetes or Slurm job that trains in a validated image",
    "export": "Write an image as a .sqsh, a .sif or a Docker archive",
    "run": "Run a command in an image",
    "probe": "Describe this node as a pool",
    "explain": "Name the cause of a failure from its log",
    "report": "Write a page of what is tested, predicted and failing",
    "clean": "Trim the cache",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"There is no command '{cmd_name}'. {did_you_mean(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"builder.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="%(version)s")
def cli() -> None:
    """Build PyTorch training images, test them on real GPUs, and only then publish tags.

    Exit codes: 0 fine, 1 a check failed, 2 wrong call or input, 3 the environment failed.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    # A cancelled CI job must clean up just as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(cli.main(arguments, "build-images", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        progress.say("Interrupted.")
        return 128 + signal.SIGINT
    except BuildImagesError as error:
        progress.error(str(error))
        return error.exit_code
    except OSError as error:
        advice = f" {FULL_DISK_ADVICE}" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        progress.error(f"{error}.{advice}")
        return EnvironmentFault.exit_code
