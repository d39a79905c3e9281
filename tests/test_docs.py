import re
import runpy
from pathlib import Path

import pytest

from halograph.flows.config.job_file import load_job
from halograph.storage.pairs import NODES
from halograph.trainer.objectives import example_unit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_reference_describes_the_settings_as_they_are():
    script = runpy.run_path(str(ROOT / "docs" / "reference" / "write_reference.py"))
    page = script["PAGE"].read_text()
    assert script["rewritten"](page) == page, "run `python docs/reference/write_reference.py`"


@pytest.mark.parametrize("guide", ["models.md", "ui.md"])
def test_mlflows_registry_goes_by_the_name_in_its_menu(guide):
    text = (ROOT / "docs" / "guides" / guide).read_text()
    assert "Model registry" in text and not re.search(r"\bModels\W+(page|tab)", text)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").rglob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_a_valid_job(path):
    job = load_job(path)
    assert job.data.node_entries or example_unit(job.task) != NODES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
