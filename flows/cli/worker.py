"""`halograph worker`."""

from typing import Annotated

from typer import Argument, Option

from halograph.flows.cli.options import SiteFile


def worker(
    address: Annotated[str, Argument(metavar="ADDRESS", help="The Dask scheduler, such as tcp://head:8786.")],
    name: Annotated[str | None, Option(metavar="N", help="Unique in the cluster. Default: host and device.")] = None,
    host: Annotated[str | None, Option(metavar="IP", help="The address at which other workers reach this one.")] = None,
    device: Annotated[
        str | None,
        Option(
            metavar="D",
            help="cpu, cuda:N, a GPU's UUID, or all for a worker on each GPU. Default: the first GPU, else cpu.",
        ),
    ] = None,
    threads: Annotated[int | None, Option(metavar="N", min=1, help="CPU threads. Default: all cores.")] = None,
    site: SiteFile = None,
) -> None:
    """Join a Dask scheduler as one worker, and rejoin it whenever it comes back."""
    from halograph.flows.config.job_file import load_site
    from halograph.tasks.cluster.worker import serve

    serve(address, name, host, device, threads, load_site(site).tls)
