"""Versions that are known not to work stay excluded."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
REQUIRED = {each.name: each for each in map(Requirement, PROJECT["dependencies"])}


def test_no_prefect_is_admitted_that_skips_the_orderly_cancel():
    assert "3.9.0" not in REQUIRED["prefect"].specifier


def test_dgl_is_required_only_where_it_has_a_wheel():
    needed = [REQUIRED["dgl"].marker.evaluate({"python_version": version}) for version in ("3.11", "3.12")]
    assert needed == [True, False]
