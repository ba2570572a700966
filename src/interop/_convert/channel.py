"""Channel. Importing this imports no array library."""

import functools
from typing import TYPE_CHECKING, Any

from interop._util.sizes import parse_size

if TYPE_CHECKING:
    from interop._convert.targets import Target


@functools.cache
def _parcels() -> Any:
    from interop._convert import parcels

    return parcels


def _target(to: Any) -> "Target":
    from interop._convert import targets

    return targets.made_from(to, None, None, True, None).but(may_refill=False)


_named_target = functools.lru_cache(16)(_target)


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None, or 0 seconds or more, not {timeout!r}")
    return timeout


class Channel:
    """Carries batches between processes, on the GPU or the host, from any library to any other.

    Give it to the other processes as you would a `multiprocessing.Queue`, or pickle it. Any number
    may send and receive. Each batch goes to one receiver, in its sender's order.

    Args:
        capacity: The most that the batches on their way may hold together, in bytes or as a size
            such as "256MiB". The first batch on a GPU allocates that much there.

    Examples:
        >>> channel = interop.Channel("1MiB")
        >>> channel.send({"steps": numpy.arange(3), "actor": 7})
        >>> channel.receive("numpy")
        {'steps': array([0, 1, 2]), 'actor': 7}
    """

    def __init__(self, capacity: int | str = "1GiB") -> None:
        from interop.sharing import member, peers, queue

        if not (size := parse_size(capacity, "capacity")):
            raise ValueError("capacity must be at least 1 byte")
        self._member = member.Member(queue.Queue.create(size), peers.PASSES_ON)

    def send(self, batch: Any, timeout: float | None = None) -> None:
        """Copy a batch into the channel. You may write to its arrays as soon as this returns.

        Args:
            batch: Whatever `convert` takes. What is no array is pickled.
            timeout: The most seconds to wait while the channel is full. By default, no limit.

        Raises:
            TimeoutError: If there was no room in time. Nothing has been sent.
            ValueError: If the batch is over the capacity.
            BrokenPipeError: If no receiver is left, or the channel has ended.

        Examples:
            >>> interop.Channel().send([numpy.ones(4), "a label"], timeout=1)
        """
        _parcels().send(self._member, batch, _checked(timeout))

    def receive(self, to: Any, timeout: float | None = None) -> Any:
        """Take the next batch. If that fails, the batch stays in the channel.

        Args:
            to: The library, as for `convert`.
            timeout: The most seconds to wait while the channel is empty. By default, no limit.

        Returns:
            What `convert(batch, to, copy=True)` gives, ready on the current stream.

        Raises:
            TimeoutError: If no batch came in time.
            EOFError: If the senders have closed the channel, and it is empty.
            ConnectionResetError: If it is empty, and its last sender went without closing it.

        Examples:
            >>> channel = interop.Channel()
            >>> channel.send(numpy.ones(4))
            >>> channel.receive("interop", timeout=1).shape
            (4,)
        """
        target = _named_target(to) if type(to) is str else _target(to)
        return _parcels().receive(self._member, target, _checked(timeout))

    def close(self) -> None:
        """Say that this process has finished with the channel. It can still receive what is left.

        Once every sender has closed it or ended, the receivers get the rest, and then `EOFError`.
        In the process that made the channel, if that has sent nothing, this closes it for all.

        Examples:
            >>> channel = interop.Channel()
            >>> channel.close()
            >>> channel.receive("numpy")
            Traceback (most recent call last):
            EOFError: the channel is closed, and has no batch left
        """
        self._member.close()

    def __repr__(self) -> str:
        from interop._native import format_bytes

        return f"<interop.Channel of {format_bytes(self._member.queue.capacity)}>"
