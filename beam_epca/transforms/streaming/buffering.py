"""Grouping by key on a watermark timer, without dropping late data."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
from apache_beam.transforms import userstate
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.utils.timestamp import Timestamp


class BufferUntilWatermarkFn(beam.DoFn):
    """Buffer each key's values in state, and flush them when the watermark passes a timer.

    `GroupByKey` silently drops late data. This `DoFn` runs in the global window, so a late value
    starts a new buffer with a new timer. A flush clears all the state of its key.

    Args:
        get_flush_time: Returns the timer's event time, from the key and the timestamp of the
            first buffered value. Both times are in Unix seconds.
        flush: Yields the output elements, from the key and its buffered values.
    """

    BUFFER = userstate.BagStateSpec("buffer", beam.coders.PickleCoder())
    IS_TIMER_SET = userstate.ReadModifyWriteStateSpec("is_timer_set", beam.coders.VarIntCoder())
    FLUSH_TIMER = userstate.TimerSpec("flush", TimeDomain.WATERMARK)

    def __init__(
        self,
        get_flush_time: Callable[[int, float], float],
        flush: Callable[[int, list[Any]], Iterable[Any]],
    ) -> None:
        super().__init__()
        self.get_flush_time = get_flush_time
        self.flush = flush

    def process(
        self,
        element: tuple[int, Any],
        timestamp: Timestamp = beam.DoFn.TimestampParam,
        buffer: Any = beam.DoFn.StateParam(BUFFER),
        is_timer_set: Any = beam.DoFn.StateParam(IS_TIMER_SET),
        flush_timer: Any = beam.DoFn.TimerParam(FLUSH_TIMER),
    ) -> None:
        key, value = element
        buffer.add(value)
        if not is_timer_set.read():
            is_timer_set.write(1)
            flush_timer.set(Timestamp.of(self.get_flush_time(key, float(timestamp))))

    @userstate.on_timer(FLUSH_TIMER)  # type: ignore[untyped-decorator]
    def flush_buffer(
        self,
        key: int = beam.DoFn.KeyParam,
        buffer: Any = beam.DoFn.StateParam(BUFFER),
        is_timer_set: Any = beam.DoFn.StateParam(IS_TIMER_SET),
    ) -> Iterable[Any]:
        yield from self.flush(key, list(buffer.read()))
        buffer.clear()
        is_timer_set.clear()
