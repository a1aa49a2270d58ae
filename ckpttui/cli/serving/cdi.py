"""`ckpttui cdi`."""

from pathlib import Path

import click

from ckpttui.cli import common
from ckpttui.cli.preload import helper_options
from ckpttui.deploy.cdi import spec
from ckpttui.helper import library
from ckpttui.support import paths


@click.command()
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the helper's copy here, and not in your state directory.",
)
@common.guard_option
@common.boost_option
@common.pass_globals
def cdi(
    given: common.Globals, directory: Path | None, guard: bool | None, boost: bool | None
) -> None:
    """Print the CDI spec that gives containers the helper.

    A container then needs only --device ckpttui.io/helper=on. It mounts a copy of the helper, which
    this command makes, so an upgrade of ckpttui cannot break it. `service --install` does all this.

    \b
    Example:
      sudo ckpttui cdi | sudo tee /etc/cdi/ckpttui.json
    """
    options = helper_options(given, guard, boost)
    directory = (directory or paths.state_directory() / "helper").absolute()
    library.copy_to(directory)
    common.print_json(spec(directory, options))
