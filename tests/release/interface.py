"""Describes the installed Halograph's public interface. Run as a module, it prints that as JSON."""

import inspect
import io
import json
import pkgutil
import re
import sys
from contextlib import redirect_stdout, suppress
from importlib import metadata
from unittest import mock

LAYERS = ("GCNConv", "SAGEConv", "GINConv", "GATConv", "GATv2Conv", "TransformerConv")
CALLABLES = (
    "halograph.flows:run",
    *(f"halograph.kernels:Graph.{method}" for method in ("from_edge_index", "from_dgl", "to")),
    *(f"halograph.kernels:nn.{layer}{method}" for layer in LAYERS for method in ("", ".forward")),
)
ERRORS = ("halograph.flows:InputError", "halograph.flows:RunError", "halograph.kernels.gpu.guard:KernelFallbackWarning")
SERVED_FLOWS = ("halograph.flows.scheduled_flows.retrain", "halograph.flows.scheduled_flows.predict")


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def console_script():
    return metadata.entry_points(group="console_scripts")["halograph"]


def help_text(*command):
    with (
        mock.patch.object(sys, "argv", ["halograph", *command, "--help"]),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        console_script().load()()
    return output.getvalue()


def commands():
    return re.findall(r"^  (\w+)", help_text().partition("Commands:")[2], re.MULTILINE)


def options(command):
    """For each flag in the command's help: whether it takes a value, whether it is required, and its default."""
    found = {}
    for entry in re.split(r"\n  (?=-)", help_text(command).partition("Options:")[2])[1:]:
        names, _, description = entry.replace("\n", "  ").partition("  ")
        default = re.search(r"\[default:\s+([^];]+)", description)
        for flag in re.findall(r"--[\w-]+", names):
            found[flag] = {
                "takes_value": not names.split()[-1].startswith("-"),
                "required": "required]" in description,
                "default": default and default[1],
            }
    return found


def documented_settings(page):
    """The rows of every Markdown table that has the columns `key` and `default`, by key."""
    found = {}
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
        if {"key", "default"} <= set(header):
            for row in (dict(zip(header, cells, strict=False)) for cells in rows[1:]):
                choices = re.findall(r"`([^`]+)`", row.get("values", ""))
                found[row["key"].strip("`")] = {"default": row["default"].strip("`") or None, "choices": choices}
    return found


def layer_weights(name):
    import torch

    layer = pkgutil.resolve_name(f"halograph.kernels:nn.{name}")
    built = layer(torch.nn.Linear(3, 4)) if name == "GINConv" else layer(3, 4)
    return {key: list(tensor.shape) for key, tensor in built.state_dict().items()}


def describe():
    from prefect.deployments.runner import EntrypointType, RunnerDeployment

    deployments = {}
    for flow in map(pkgutil.resolve_name, SERVED_FLOWS):
        deployment = RunnerDeployment.from_flow(flow, "nightly", entrypoint_type=EntrypointType.MODULE_PATH)
        deployments[deployment.entrypoint] = {"flow": flow.name, "parameters": parameters(flow.fn)}
    return {
        "console_script": console_script().value,
        "commands": {command: options(command) for command in commands()},
        "callables": {name: parameters(pkgutil.resolve_name(name)) for name in CALLABLES},
        "errors": {name: [base.__name__ for base in pkgutil.resolve_name(name).__mro__] for name in ERRORS},
        "layer_weights": {name: layer_weights(name) for name in LAYERS},
        "deployments": deployments,
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
