"""`ckpttui save` and `load`."""

import click

save = click.Command("save", hidden=True)
load = click.Command("load", hidden=True)
