"""`ckpttui metrics`."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from ckpttui.cli import common
from ckpttui.errors import CkpttuiError
from ckpttui.support import files


@click.command()
@click.option("--port", default=9842, type=click.IntRange(0, 65535), show_default=True)
@click.option("--address", default="127.0.0.1", show_default=True, help="Where to listen.")
@click.option("--once", is_flag=True, help="Print the metrics and exit.")
@click.option(
    "--textfile",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Replace this file and exit, for node_exporter's textfile collector.",
)
@common.driver_option
@common.pass_globals
def metrics(
    options: common.Globals, port: int, address: str, once: bool, textfile: Path | None
) -> None:
    """Export states and transitions to Prometheus.

    \b
    Example:
      sudo ckpttui metrics --textfile /var/lib/node_exporter/ckpttui.prom
    """
    try:
        import prometheus_client as prometheus
    except ImportError:
        raise CkpttuiError(
            "The exporter needs prometheus-client. In the checkout, run: pip install '.[metrics]'"
        ) from None
    from ckpttui.metrics import HostCollector

    registry = prometheus.CollectorRegistry()
    registry.register(HostCollector(options.monitor(), options.host.ledger.store))
    if textfile:
        return _write_textfile(textfile, prometheus.generate_latest(registry))
    if once:
        sys.stdout.buffer.write(prometheus.generate_latest(registry))
        return None
    try:
        server, thread = prometheus.start_http_server(port, address, registry)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise CkpttuiError(f"Cannot listen on {address}:{port}: {reason}. Try another") from None
    common.print_err(f"Serving http://{address}:{server.server_port}/metrics")
    with suppress(KeyboardInterrupt):
        thread.join()
    return None


def _write_textfile(path: Path, data: bytes) -> None:
    # prometheus_client's own writer has a draft whose name can be guessed, and follows symlinks.
    try:
        files.replace(path, data)
    except OSError as error:
        raise CkpttuiError(f"Cannot write {path}: {error.strerror}. Choose another") from None
