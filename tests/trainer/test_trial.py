import pytest
import torch

from halograph.storage.graph import VAL
from halograph.trainer.distributed.transport import Transport
from halograph.trainer.evaluation import Tally
from halograph.trainer.events import Events
from halograph.trainer.requests import Launch, TrainTrial
from support.jobs import account_here, assign, write_job


@pytest.mark.parametrize(("labels", "mode"), [("class", "sampled"), ("number", "full"), ("list", "full")])
def test_a_trial_scores_as_a_run_does_and_judges_nothing_but_validation(tmp_path, monkeypatch, labels, mode):
    assignment = assign(write_job(tmp_path, labels=labels, train={"mode": mode, "epochs": 4}), 1)
    judged, start = set(), Tally.__init__
    with monkeypatch.context() as patch:
        patch.setattr(Tally, "__init__", lambda *arguments: judged.add(arguments[3]) or start(*arguments))
        request = Launch.from_json(Launch(TrainTrial(assignment)).to_json()).request
        answer = request.carry_out(Transport(torch.device("cpu"), Events()))
    assert judged == {VAL} and not assignment.scores.exists()

    account = account_here(assignment)
    assert answer["best_epoch"] == account.best_epoch + 1
    assert answer["val"] == pytest.approx(account.val)
    assert answer["baselines"] == {name: by_split["val"] for name, by_split in account.baselines.items()}
