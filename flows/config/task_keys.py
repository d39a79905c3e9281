"""Keys that a job's task or head would ignore. They are refused as the file is read, before any server starts."""

from operator import attrgetter

from halograph.storage.settings.data import AUTO
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import Job, ModelSettings, TrainSettings
from halograph.tasks.ingest.typed.job_keys import check_keys
from halograph.tasks.train.model_card import check_settings_suit
from halograph.trainer.objectives import example_unit

# With their defaults, which they keep under any other head.
COSINE_KEYS = {"train.temperature": TrainSettings.temperature, "model.length_power": ModelSettings.length_power}


def check_task_keys(job: Job) -> None:
    unit, model = example_unit(job.task), job.model
    check_keys(unit, job.data, job.target, job.predict.as_of)
    check_settings_suit(job, unit)
    may_be_cosine = model.link_head == "cosine" or (model.link_head is None and model.type == AUTO)
    for key, default in COSINE_KEYS.items():
        value = attrgetter(key)(job)
        require(may_be_cosine or value == default, key, value, "left out, as only model.link_head: cosine heeds it")
