"""A rank other than the first, started by the worker as `python -m ... SOCKET`."""

from multiprocessing.connection import Connection

from tailrace.core.child import adopt, ending_abruptly

if __name__ == "__main__":
    with ending_abruptly():
        connection = Connection(adopt().detach())
        from tailrace.backends.pytorch.ranks import follow  # Slow, so only once adopted.

        follow(connection)
