"""A stand-in for a GPU, so that the trainer's device path runs where there is none.

To torch it is a device of its own, called `standin`. Its memory is the host's, and the CPU does its arithmetic. It
refuses what CUDA and NCCL refuse, and what would be a race between their streams. It counts what is costly there.

    card.py        memory, streams, events and the counts
    operators.py   torch's operators on its tensors
    nccl.py        collectives
    kernels.py     Triton and cuSPARSE

Installing it changes torch for good, so only a rank's own process does: see `support.gpus`.
"""
