import pytest

from halograph.flows.run.form import Form
from halograph.flows.run.request import Request
from halograph.storage.errors import InputError

EDGES = "data.edges.path=ftp://me:{}@127.0.0.1/e.csv"
SHOWN = (EDGES.format("***"), "train.epochs=50")  # what the form is filled in with


@pytest.fixture
def schedule(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {edges: {path: edges.csv}}")
    return Request.of(tmp_path / "job.yaml", [EDGES.format("s3cret"), "train.epochs=50"])


def form(schedule, job=None, date="", overrides=(), **train):
    return Form(job or schedule.job, date, [*SHOWN, *overrides], {"epochs": "", "lr": "", **train})


def test_an_untouched_form_is_the_schedules_request_with_its_secrets_back(schedule):
    untouched = form(schedule, overrides=[" "])  # an item that was added and left empty
    request = untouched.request(schedule, "2031-05-24")
    assert (request.overrides, request.date, untouched.notices(schedule)) == (schedule.overrides, "2031-05-24", [])


def test_a_field_replaces_the_schedules_own_value_and_says_so(schedule):
    entered = form(schedule, epochs=" 4", lr="0.1", overrides=["train.lr = 0.1"])
    assert entered.request(schedule, "2031-05-24").load_job().train.epochs == 4
    assert entered.notices(schedule) == ["The form's epochs, 4, is used in place of the schedule's train.epochs=50."]


def test_a_secret_typed_in_the_form_is_warned_of(schedule):
    (notice,) = form(schedule, overrides=[EDGES.format("other")]).notices(schedule)
    assert "Prefect stores" in notice


@pytest.mark.parametrize(
    ("entered", "message"),
    [
        ({"epochs": "ten"}, "In the form, epochs: train.epochs is 'ten', but must be"),
        ({"epochs": "4", "lr": "-1"}, "In the form, lr: train.lr is -1"),
        ({"epochs": "ten", "lr": "fast"}, "In the form, epochs: train.epochs is 'ten'"),
        ({"lr": "0.1", "overrides": ["train.lr=0.2"]}, "In the form, lr is 0.1, but overrides has train.lr=0.2"),
        ({"overrides": ["model.hiden=8"]}, "In the form, overrides: Unknown key model.hiden"),
        ({"overrides": ["model.hidden: 8"]}, "In the form, overrides: The entry takes KEY=VALUE"),
        ({"date": "24 May"}, "In the form, date: The date is '24 May'"),
        ({"job": "absent.yaml"}, "In the form, job: Cannot read"),
    ],
)
def test_a_mistake_in_the_form_is_laid_at_its_field(schedule, entered, message):
    with pytest.raises(InputError) as raised:
        form(schedule, **entered).request(schedule, "2031-05-24")
    assert str(raised.value).startswith(message) and "job.yaml" not in str(raised.value)


def test_a_mistake_in_the_file_is_still_the_files(schedule, tmp_path):
    (tmp_path / "job.yaml").write_text("data: {edges: {path: edges.csv}}\nmodel: {hiden: 8}")
    with pytest.raises(InputError, match=r"^job\.yaml: Unknown key model\.hiden"):
        form(schedule, epochs="4").request(schedule, "2031-05-24")
