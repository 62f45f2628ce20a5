"""Runs a function in a forked process."""

import multiprocessing


def run_in_fork(function):
    """Returns the result of `function()` in a forked child process, or raises its exception."""

    def send_outcome():
        try:
            queue.put((function(), None))
        except Exception as error:
            queue.put((None, error))

    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=send_outcome, daemon=True)
    child.start()
    result, error = queue.get(timeout=60)
    child.join()
    if error:
        raise error
    return result
