"""`python tether.py PARENT COMMAND...` becomes COMMAND, which the kernel kills when PARENT ends, however it ends."""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        sys.exit("the parent has already ended")
    os.execv(sys.argv[2], sys.argv[2:])
