"""A user's model that meets faults on cue. Tests copy this file beside their job.

`faults.json` there maps an epoch to what rank 1 does on reaching it. A fault happens once, unless it is `always`.
"""

import json
import os
import signal
import time
from pathlib import Path

import psutil
from torch import nn

from halograph.kernels.nn import GCNConv

HERE = Path(__file__).parent


class Layer(GCNConv):
    def __init__(self, inputs, outputs, counts_epochs):
        super().__init__(inputs, outputs)
        self.counts_epochs = counts_epochs
        self.register_buffer("epochs", self.bias.new_zeros(()))  # a buffer, so that it follows a checkpoint

    def forward(self, x, graph):
        out = super().forward(x, graph)
        if self.training and self.counts_epochs and os.environ.get("RANK") == "1":
            out = out * meet_fault(int(self.epochs))
        self.epochs += self.training
        return out


class Model(nn.Module):
    def __init__(self, in_features, classes, settings):
        super().__init__()
        self.layers = nn.ModuleList([Layer(in_features, settings.hidden, True), Layer(settings.hidden, classes, False)])


def meet_fault(epoch):
    faults = json.loads((HERE / "faults.json").read_text())
    fault = faults.get(str(epoch), "")
    if fault and not fault.startswith("always "):
        (HERE / "faults.json").write_text(json.dumps({**faults, str(epoch): ""}))
    match fault.removeprefix("always "):
        case "raise":
            raise ValueError("the model's own complaint")
        case "kill rank":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stop rank":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "kill worker":
            family = psutil.Process().parent().parent().children(recursive=True)  # of the driver
            next(process for process in family if '"name": "w1"' in " ".join(process.cmdline())).kill()
            time.sleep(60)
        case "hold":
            (HERE / "held").touch()
            while (HERE / "held").exists():
                time.sleep(0.05)
        case "nan":
            return float("nan")
    return 1.0
