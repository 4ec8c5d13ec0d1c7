"""Faults for worker processes to meet. They import this module, so it imports nothing heavy."""

import os


def fatal_in_workers(parent, read):
    if os.getpid() != parent:
        os._exit(1)
    return read()
