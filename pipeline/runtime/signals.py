"""Signal handlers that record SIGTERM and SIGINT in a stop flag that every thread can read."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class StopFlag:
    """The number of the last signal received, or 0.

    This is not a `threading.Event`, because a signal handler that acquires a lock can deadlock.
    """

    signal: int = 0


_active_flags: list[StopFlag] = []


def is_stop_requested() -> bool:
    return any(flag.signal for flag in _active_flags)


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a run. SIGHUP is excluded if it is ignored, as under `nohup`."""
    has_sighup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if has_sighup else [])]


def defer_stop_signals() -> AbstractContextManager[StopFlag]:
    """Record stop signals in a flag, so that a training loop can save a checkpoint and then exit.

    A second Ctrl-C raises `KeyboardInterrupt` immediately.
    """
    return _install_handlers(get_stop_signals(), raise_immediately=False)


def track_keyboard_interrupt() -> AbstractContextManager[StopFlag]:
    """Set a flag before `KeyboardInterrupt` is raised, so that threads being joined can stop."""
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return _install_handlers([signal.SIGINT] if has_default_handler else [], raise_immediately=True)


@contextmanager
def _install_handlers(signals: Sequence[int], raise_immediately: bool) -> Iterator[StopFlag]:
    def handle_signal(signal_number: int, _frame: object) -> None:
        previous_signal, flag.signal = flag.signal, signal_number
        if raise_immediately or previous_signal == signal_number == signal.SIGINT:
            raise KeyboardInterrupt

    _active_flags.append(flag := StopFlag())
    signals = signals if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signum: signal.signal(signum, handle_signal) for signum in signals}
    try:
        yield flag
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
        _active_flags.remove(flag)
