"""Optuna's part: which settings to try next, and when to give a trial up.

Each answer is worked out afresh from the trials so far and the seed. So a search that is interrupted and continued
tries what one that ran through would have.
"""

import statistics
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate

import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import MedianPruner, PatientPruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from halograph.flows.tuning.space import Settings, Space
from halograph.flows.tuning.study import Trial
from halograph.storage.stages import fingerprint

RANDOM_TRIALS = 8  # before TPE has enough to go by
GUIDED_DRAWS, DRAWS = 10, 200  # for one trial: TPE may keep asking for what was tried already, or costs too much
LEAST_FINISHED = 3  # trials, for a median to mean something
# As shares of a usual trial's epochs: how long no trial is pruned, and how long one may go without improving.
WARM_UP, PATIENCE = 0.2, 0.1
LEAST_PATIENCE = 3

optuna.logging.set_verbosity(optuna.logging.ERROR)


def next_settings(space: Space, trials: Sequence[Trial], accepts: Callable[[Settings], bool]) -> Settings | None:
    """The job's own at first, and then new ones that `accepts` passes. None if the space has no more."""
    if not trials:
        return space.own_settings()
    seed = int(fingerprint([space.job.train.seed, len(trials)])[:8], 16)
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        sampler = TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(_as_evidence(space, trial) for trial in trials if trial.state != "unfinished")
    distributions = {key: dimension.distribution() for key, dimension in space.dimensions.items()}
    seen = [trial.settings for trial in trials]
    for draw in range(DRAWS):
        if draw == GUIDED_DRAWS:
            study.sampler = RandomSampler(seed)
        drawn = study.ask(distributions)
        settings = space.completed({key: space.dimensions[key].value_of(drawn.params[key]) for key in distributions})
        if settings not in seen and accepts(settings):
            return settings
        seen.append(settings)
        study.tell(drawn, state=TrialState.FAIL)
    return None


def _as_evidence(space: Space, trial: Trial) -> FrozenTrial:
    """TPE passes over trials that failed. One pruned before its first epoch ranks last, so its like is avoided."""
    parameters = {key: dimension.parameter_of(trial.settings[key]) for key, dimension in space.dimensions.items()}
    parameters = {key: parameter for key, parameter in parameters.items() if parameter is not None}
    return create_trial(
        state=TrialState.COMPLETE if trial.state == "finished" else TrialState.PRUNED,
        value=max(trial.curve) if trial.state == "finished" else None,
        intermediate_values={len(trial.curve): max(trial.curve)} if trial.state == "pruned" else {},
        params=parameters,
        distributions={key: space.dimensions[key].distribution() for key in parameters},
    )


class Pruning:
    """Gives a trial up once it has stopped improving, and is below what half of those that finished had by then."""

    def __init__(self, earlier: Sequence[Trial], epochs: int) -> None:
        curves = [trial.curve for trial in earlier if trial.state == "finished"]
        usual = statistics.median(map(len, curves)) if curves else epochs
        median = MedianPruner(n_startup_trials=LEAST_FINISHED, n_warmup_steps=int(WARM_UP * usual))
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            pruner = PatientPruner(median, patience=max(int(PATIENCE * usual), LEAST_PATIENCE))
        study = optuna.create_study(direction="maximize", sampler=RandomSampler(0), pruner=pruner)
        for curve in curves:
            best_so_far = list(accumulate(curve, max))
            best_so_far += best_so_far[-1:] * (epochs - len(curve))  # one that stopped early keeps its score
            study.add_trial(create_trial(value=max(curve), intermediate_values=dict(enumerate(best_so_far))))
        self._trial, self._last_epoch = study.ask(), epochs - 1

    def gives_up(self, epoch: int, score: float) -> bool:
        """Called for each epoch in turn, counted from 0. More is better."""
        # Optuna takes a score that stays the same for one that still improves, so each is a trifle less than the last.
        self._trial.report(score - 1e-12 * epoch * max(abs(score), 1e-12), epoch)
        return epoch < self._last_epoch and self._trial.should_prune()
