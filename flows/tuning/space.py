"""The settings that a job's trials may have: the usual ones, less those that are held, and the user's own."""

import difflib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any, Self, get_type_hints

from halograph.flows.config.settings_file import build, dotted_keys, with_overrides
from halograph.flows.config.task_keys import COSINE_KEYS, check_task_keys
from halograph.flows.tuning.dimensions import Choice, Dimension, Range
from halograph.flows.tuning.usual_space import Dimensions, Traits, usual_space
from halograph.storage.errors import InputError
from halograph.storage.settings.data import AUTO
from halograph.storage.settings.fields import require
from halograph.storage.settings.job import ATTENTION_TYPES, MODEL_TYPES, Job, ModelSettings, TrainSettings

Settings = dict[str, Any]  # JSON values by dotted key
Check = Callable[[Job], object]  # raises `InputError` for a job that does not suit the data


@dataclass(frozen=True)
class _Sections:
    model: ModelSettings
    train: TrainSettings


SEARCHABLE = [key for key in dotted_keys(_Sections) if "." in key and key != "train.warm_start"]


@dataclass(frozen=True)
class Space:
    job: Job  # with nothing left to `auto`
    dimensions: dict[str, Dimension]

    @classmethod
    def of(cls, job: Job, traits: Traits, *, held: Collection[str] = (), check: Check = lambda job: None) -> Self:
        """The keys that are `held` keep the job's values, as those of `tune.fixed` do, unless `tune.space` has them."""
        check_keys(job)
        own = {key: _own_dimension(job, key, values, check) for key, values in job.tune.values_by_key().items()}
        held = {*held, *job.tune.fixed} - set(own)

        def allowed(key: str, value: Any) -> bool:
            settings = _with_consequences(job, {key: value})
            return not held & set(settings) and _fault(job, settings, check) is None

        usual = {}
        for key, dimension in usual_space(job, traits).items():
            if isinstance(dimension, Choice):
                dimension = Choice([value for value in dimension.values if allowed(key, value)])
                if len(dimension.values) < 2:
                    continue
            if key not in held:
                usual[key] = dimension
        return cls(job, _heeded_by_some_head(job, usual, own))

    def own_settings(self) -> Settings:
        """The job's own value of each key that is searched."""
        sections = json.loads(json.dumps(asdict(_Sections(self.job.model, self.job.train))))
        return {key: sections[key.partition(".")[0]][key.partition(".")[2]] for key in self.dimensions}

    def completed(self, values: Mapping[str, Any]) -> Settings:
        """`values`, and the other keys that must change with them."""
        return _with_consequences(self.job, values)

    def job_with(self, settings: Mapping[str, Any]) -> Job:
        return _job_with(self.job, settings)


def check_keys(job: Job) -> None:
    """What can be refused about the `tune` section before the data is read."""
    for section, keys in (("tune.space", job.tune.values_by_key()), ("tune.fixed", job.tune.fixed)):
        for key in keys:
            if key not in SEARCHABLE:
                close = difflib.get_close_matches(key, SEARCHABLE, 1)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise InputError(
                    f"{section} names {key}, but only keys of `model` and `train` are searched, such as train.lr, "
                    f"and never train.warm_start.{hint}"
                )


def _own_dimension(job: Job, key: str, values: Any, check: Check) -> Dimension:
    name = f"tune.space.{key}"
    if isinstance(values, list):
        require(AUTO not in values, name, values, "without `auto`, which is no value of its own")
        dimension: Dimension = Choice(values)
        extremes = values
    else:
        section, _, field = key.partition(".")
        whole = get_type_hints(get_type_hints(_Sections)[section])[field] in (int, int | None)
        dimension = Range(values["low"], values["high"], values.get("log", False), whole)
        extremes = [dimension.low, dimension.high]
    for value in extremes:
        if fault := _fault(job, _with_consequences(job, {key: value}), check):
            raise InputError(f"{name} holds {value!r}, which the job cannot take. {fault}")
    return dimension


def _heeded_by_some_head(job: Job, usual: Dimensions, own: Dimensions) -> Dimensions:
    """Both together. Only the cosine head has a temperature, and its embeddings have no size to penalise."""
    space = usual | own
    searched = space.get("model.link_head")
    heads = {job.model.link_head, *(searched.values if isinstance(searched, Choice) else ())}
    for key in COSINE_KEYS if "cosine" not in heads else ():
        if key in own:
            raise InputError(f"tune.space names {key}, but no trial has model.link_head: cosine. Set that too.")
        space.pop(key, None)
    if heads == {"cosine"} and "train.embedding_penalty" not in own:
        space.pop("train.embedding_penalty", None)
    return space


def _with_consequences(job: Job, values: Mapping[str, Any]) -> Settings:
    settings, model = dict(values), job.model
    kind, layers = settings.get("model.type", model.type), settings.get("model.layers", model.layers)
    if kind in MODEL_TYPES and kind not in ATTENTION_TYPES and settings.get("model.heads", model.heads) != 1:
        settings["model.heads"] = 1
    if kind in MODEL_TYPES and kind not in ("sage", "gin") and settings.get("model.aggr", model.aggr):
        settings["model.aggr"] = None
    if settings.get("model.label_inputs") and not settings.get("model.head", model.head):
        settings["model.head"] = True
    for key in ("residual", "layer_norm", "projection") if kind == "lightgcn" else ():
        if settings.get(f"model.{key}", getattr(model, key)):
            settings[f"model.{key}"] = False
    is_cosine = settings.get("model.link_head", model.link_head) == "cosine"
    for key, default in COSINE_KEYS.items():
        if not is_cosine and settings.get(key, attrgetter(key)(job)) != default:
            settings[key] = default
    if (
        is_cosine
        and "train.embedding_penalty" in settings
        and "train.embedding_penalty" not in job.tune.values_by_key()
    ):
        settings["train.embedding_penalty"] = job.train.embedding_penalty
    fanouts = settings.get("train.fanouts", job.train.fanouts)
    if isinstance(fanouts, list | tuple) and fanouts and isinstance(layers, int) and len(fanouts) != layers:
        settings["train.fanouts"] = [fanouts[min(hop, len(fanouts) - 1)] for hop in range(layers)]
    return settings


def _job_with(job: Job, settings: Mapping[str, Any]) -> Job:
    tree = with_overrides(asdict(_Sections(job.model, job.train)), settings)
    changed = replace(job, **vars(build(_Sections, tree, "With these settings", str)))
    check_task_keys(changed)
    return changed


def _fault(job: Job, settings: Mapping[str, Any], check: Check) -> str | None:
    try:
        check(_job_with(job, settings))
    except InputError as error:
        return str(error)
    return None
