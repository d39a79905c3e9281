"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

JobFile = Annotated[Path, Argument(metavar="JOB", help="The job file.")]
WorkspaceOption = Annotated[
    Path | None,
    Option("--workspace", metavar="DIR", help="Where stages, runs and records are kept. Default: .halograph"),
]
Workers = Annotated[
    int | None,
    Option(
        "--workers",
        metavar="N",
        help="Size of the local cluster; default one per GPU, else one. With --scheduler, how many to wait for.",
    ),
]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
SiteFile = Annotated[Path | None, Option("--site", metavar="FILE", help="A site file: cluster and server addresses.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a job key, as in train.lr=0.003. Repeatable.")
]
Date = Annotated[
    str | None,
    Option("--date", metavar="YYYY-MM-DD", help="What {date} in the job's paths stands for. Default: today."),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
PrefectPort = Annotated[
    int | None, Option(metavar="N", min=0, max=65535, help="Prefect's port; 0 for any. Default: 4200, if that is free.")
]
MlflowPort = Annotated[
    int | None, Option(metavar="N", min=0, max=65535, help="MLflow's port; 0 for any. Default: 5000, if that is free.")
]
