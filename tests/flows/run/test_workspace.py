import pytest

from halograph.flows.run.workspace import Workspace
from halograph.storage.checksums import Damaged, write_sealed
from halograph.storage.files import locked, write_json
from halograph.storage.settings.site import Site
from support.damage import DAMAGES

URLS = {"prefect": "http://127.0.0.1:1", "mlflow": "http://127.0.0.1:2"}


@pytest.fixture
def served(tmp_path):
    workspace = Workspace.create(Site(workspace=str(tmp_path)))
    with locked(workspace.lock("servers")):
        yield workspace


@pytest.mark.parametrize("write", [write_sealed, write_json], ids=["sealed", "as released"])
def test_running_servers_are_found_once_they_have_started(served, write):
    assert served.running_servers() == {}
    write(served.servers_file, URLS)
    assert served.running_servers() == URLS


@pytest.mark.parametrize("damage", DAMAGES[:3])
def test_a_damaged_record_of_the_servers_is_named_with_the_remedy(served, damage):
    write_sealed(served.servers_file, URLS)
    damage(served.servers_file)
    with pytest.raises(Damaged, match=f"{served.servers_file} .*halograph ui"):
        served.running_servers()
