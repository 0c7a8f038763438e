"""Parallel decoding of the next cases, in order and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from fewsight.inference.inputs import ModelInput

# Of one case: 133 frames at 224 px. The consumer's thread decodes any further frames.
MAX_PREFETCH_BYTES = 20_000_000
LazyCase = tuple[str, Iterator[ModelInput]]  # a name, and frames that are decoded on iteration


def prefetch_cases(cases: Iterable[LazyCase], thread_count: int) -> Iterator[LazyCase]:
    """Yield `cases` with the same frames and errors, decoding up to `2 * thread_count` ahead.

    The consumer must read a case's frames before it takes the next case. With a `thread_count` of
    1, its own thread decodes every frame.
    """
    if thread_count == 1:
        yield from cases
        return
    pending: deque[LazyCase] = deque()
    pool = ThreadPoolExecutor(thread_count, "decoder")
    try:
        for name, frames in cases:
            decoded: deque[ModelInput] = deque()
            future = pool.submit(_decode_first_frames, frames, decoded)
            pending.append((name, _iter_frames(future, decoded, frames)))
            if len(pending) > 2 * thread_count:
                yield pending.popleft()
        yield from pending
    finally:
        pool.shutdown(cancel_futures=True)


def _decode_first_frames(frames: Iterator[ModelInput], decoded: deque[ModelInput]) -> None:
    for frame in frames:
        decoded.append(frame)
        if len(decoded) * frame.pixels.nbytes >= MAX_PREFETCH_BYTES:
            return


def _iter_frames(
    future: Future[None], decoded: deque[ModelInput], remaining: Iterator[ModelInput]
) -> Iterator[ModelInput]:
    error = future.exception()  # waits for `_decode_first_frames`
    while decoded:
        yield decoded.popleft()
    if error:
        raise error
    yield from remaining
