"""A terminal of the sandbox's own, joined to the user's. It gives a shell its job control and Ctrl-C."""

import fcntl
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# Run in the image, this makes the command's input its controlling terminal.
TAKE_CONTROL = ("/usr/bin/setsid", "--ctty", "--wait")
_READ_BYTES = 1 << 16


def is_at_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


@dataclass(frozen=True)
class Terminal:
    _outer: int
    # The sandbox gets this end.
    inner: int

    def relay(self) -> None:
        """Pass keys in and output out, until the sandbox has let go of its end."""
        keyboard, typed = sys.stdin.fileno(), b""
        os.close(self.inner)
        # A long paste must not block while the command waits to print.
        os.set_blocking(self._outer, False)
        while True:
            readable, writable, _ = select.select([self._outer, keyboard], [self._outer] if typed else [], [])
            if keyboard in readable:
                if not (keys := os.read(keyboard, _READ_BYTES)):
                    return
                typed += keys
            try:
                if self._outer in readable:
                    sys.stdout.buffer.write(os.read(self._outer, _READ_BYTES))
                    sys.stdout.flush()
                elif writable:
                    typed = typed[os.write(self._outer, typed) :]
            except BlockingIOError:
                continue
            except OSError:
                return


@contextmanager
def own_terminal() -> Iterator[Terminal]:
    keyboard = sys.stdin.fileno()
    settings = termios.tcgetattr(keyboard)
    outer, inner = os.openpty()

    def copy_size(*_: object) -> None:
        fcntl.ioctl(outer, termios.TIOCSWINSZ, fcntl.ioctl(keyboard, termios.TIOCGWINSZ, bytes(8)))

    copy_size()
    earlier_handler = signal.signal(signal.SIGWINCH, copy_size)
    tty.setraw(keyboard, termios.TCSADRAIN)
    try:
        yield Terminal(outer, inner)
    finally:
        signal.signal(signal.SIGWINCH, earlier_handler)
        os.close(outer)
        with suppress(termios.error):
            termios.tcsetattr(keyboard, termios.TCSADRAIN, settings)
