import pytest
import yaml

from halograph.flows.config.job_file import load_job
from halograph.flows.tuning.dimensions import Choice, Range
from halograph.flows.tuning.search import next_settings
from halograph.flows.tuning.space import Space
from halograph.flows.tuning.study import Trial
from halograph.flows.tuning.usual_space import Traits
from halograph.storage.errors import InputError

SHAPE = {"model.hidden", "model.layers", "model.type", "model.label_inputs"}
RATES = {"train.lr", "train.weight_decay", "model.dropout", "model.input_dropout"}


@pytest.fixture
def space_of(tmp_path):
    def make(weighted=False, held=(), overrides=None, **sections):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({"data": {"edges": {"path": "e.csv"}}, **sections}))
        return Space.of(load_job(tmp_path / "job.yaml", overrides), Traits(weighted=weighted), held=held)

    return make


@pytest.mark.parametrize(
    ("options", "left_out"),
    [
        ({}, set()),
        ({"weighted": True}, {"model.type"}),
        ({"model": {"type": "mine:Net"}}, {"model.type", "model.layers", "model.label_inputs"}),
        ({"train": {"warm_start": "job@champion"}}, SHAPE),
        ({"tune": {"fixed": ["model.type", "train.lr"]}}, {"model.type", "train.lr"}),
        (
            {"held": ["train.fanouts", "model.head"], "train": {"fanouts": [5, 5]}},
            {"model.layers", "model.label_inputs"},
        ),
        ({"held": ["model.heads"], "model": {"type": "gat", "heads": 2}}, {"model.type"}),
    ],
)
def test_only_what_the_job_allows_is_searched(space_of, options, left_out):
    assert set(space_of(**options).dimensions) == (SHAPE | RATES) - left_out


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"type": "gatv2", "heads": 4}, "train": {"mode": "sampled", "fanouts": [15, 5]}},
        {"model": {"type": "gin", "aggr": "max", "hidden": 1}, "cache": {"embedding_max_age": 2}},
    ],
)
def test_every_draw_is_a_valid_job(space_of, sections):
    space, trials = space_of(**sections), []
    for number in range(1, 13):
        trials.append(Trial(number, next_settings(space, trials, lambda settings: True)))
    jobs = [space.job_with(trial.settings) for trial in trials]
    assert len({job.model.type for job in jobs}) > 2 and len({job.model.layers for job in jobs}) > 2
    assert all(job.fanouts[0] == space.job.fanouts[0] for job in jobs)


def test_the_users_space_replaces_adds_and_wins_over_set(space_of):
    own = {"model.hidden": [7, 9], "train.epochs": {"low": 10, "high": 20}, "model.dropout": {"low": 0, "high": 0.2}}
    space = space_of(tune={"space": own}, held=["model.hidden"], overrides={"tune.space.train.lr": [0.1, 0.2]})
    assert {key: space.dimensions[key] for key in (*own, "train.lr")} == {
        "model.hidden": Choice([7, 9]),
        "train.epochs": Range(10, 20, whole=True),
        "model.dropout": Range(0, 0.2),
        "train.lr": Choice([0.1, 0.2]),
    }


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"space": {"train.lrr": [1]}}, "Did you mean train.lr"),
        ({"space": {"data.normalize": ["none"]}}, "only keys of `model` and `train`"),
        ({"fixed": ["hidden"]}, "Did you mean model.hidden"),
        ({"space": {"train.lr": 0.1}}, "a list of values, or a range"),
        ({"space": {"train.lr": []}}, "a list of values, or a range"),
        ({"space": {"train.lr": {"low": 0, "high": 1, "log": True}}}, "above 0 with `log`"),
        ({"space": {"train.lr": {"low": 2, "high": 1}}}, "or a range"),
        ({"space": {"model.dropout": [0.1, 1.5]}}, "holds 1.5.*below 1"),
        ({"space": {"model.hidden": ["wide"]}}, "holds 'wide'"),
        ({"space": {"model.hidden": {"low": 1.5, "high": 4}}}, "holds 1.5"),
        ({"space": {"model.type": ["auto", "gcn"]}}, "without `auto`"),
        ({"space": {"train.lr": [1]}, "fixed": ["train.lr"]}, "without train.lr"),
    ],
)
def test_a_mistake_in_the_tune_section_is_named(space_of, tune, message):
    with pytest.raises(InputError, match=message):
        space_of(tune=tune)


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("model", [{}, {"input_dropout": 0.3}])
def test_the_first_trial_is_the_job_itself_and_input_dropout_is_searched_where_it_matters(space_of, model, is_wide):
    job = space_of(model=model).job
    space = Space.of(job, Traits(is_wide=is_wide))
    assert space.job_with(next_settings(space, [], lambda settings: True)) == job
    expected = Range(0.0, 0.9) if is_wide else None if model else Choice([None, 0.0])
    assert space.dimensions.get("model.input_dropout") == expected
