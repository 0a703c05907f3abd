"""Telling threads of a signal. Cancelling a task does not wake the thread that it waits for."""

import threading

interrupted = threading.Event()
