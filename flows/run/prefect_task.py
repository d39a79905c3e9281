"""The thin Prefect task on top of each stage's plain function."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, State

from halograph.flows.run.prefect_errors import stand_in
from halograph.flows.run.prefect_watch import why_stopped

T = TypeVar("T")


def run_as_task(name: str, work: Callable[[], T], after: State[Any] | None) -> tuple[T, State[Any]]:
    """Run `work` as the task `name`, which ends in the state Reused if its result says `reused`.

    Prefect's own cache stays off: it hashes a path by name, and so would take new data at an old path for a hit.
    Values pass around Prefect, which would otherwise walk, copy and pickle them.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
    def stage() -> State[Any] | None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
            if isinstance(error, Exception):
                raise stand_in(error) from None
            return Cancelled(message=why_stopped(error))  # Prefect would call it a crash
        if getattr(results[0], "reused", False):
            return Completed(name="Reused", message="An earlier run made this from the same inputs.")
        return None

    state = stage(return_state=True, wait_for=[after] if after and after.is_completed() else None)
    if errors:
        raise errors[0]
    if not results:
        state.result()  # raises whatever kept the task from running
    return results[0], state
