"""A script that ends its parent, a rank, once that has sent no heartbeat for some seconds. See ``Sentry``."""

import os
import select
import signal
import sys
import time


def main(seconds: float, receiver: int) -> None:
    """``receiver`` is the thread or the process that gets the signal for a dump of the stack."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    silence = 0
    while silence < seconds:  # Seconds are counted, so that the time of a suspended job is left out.
        is_readable = bool(select.select([0], [], [], 1)[0])
        if os.getppid() != parent or (is_readable and not os.read(0, 4096)):
            return
        silence = 0 if is_readable else silence + 1
    sys.stderr.write(f"NanWatch: this rank has held the GIL for {silence} s, so hang_timeout ends it. Its stack:\n")
    sys.stderr.flush()
    os.kill(receiver, signal.SIGURG)
    time.sleep(0.5)
    os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
