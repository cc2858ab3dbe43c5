"""Running part of a test in a real process of its own. Forking spares each one the import of ADK."""

import gc
import multiprocessing
import os
import signal
import time
import traceback

KILLED = "killed"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Child:
    def __init__(self, function, *args, **kwargs):
        context = multiprocessing.get_context("fork")
        self._results, sender = context.Pipe(duplex=False)

        def main():
            gc.freeze()  # a collection would copy every page that is shared with the parent
            try:
                sender.send((True, function(*args, **kwargs)))
            except BaseException:
                sender.send((False, traceback.format_exc()))

        self._process = context.Process(target=main)
        self._process.start()
        sender.close()
        self.pid = self._process.pid

    def result(self, timeout=60):
        """What the function returned, or `KILLED`. Its exception fails the test."""
        try:
            assert self._results.poll(timeout), f"the child is still running after {timeout} s"
            succeeded, value = self._results.recv()
        except EOFError:
            return KILLED
        finally:
            self._process.kill()
            self._process.join()
        assert succeeded, value
        return value


def in_child(function, *args, **kwargs):
    return Child(function, *args, **kwargs).result()


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
