"""Thread pools that decode uploads while other threads run the model.

Long requests have separate pools, so that they never block a single image. On a CPU, a request's
own thread decodes it. On a GPU, that thread only waits, and a pool decodes its files in parallel.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Lock
from typing import Literal, NamedTuple

from PIL import Image
from starlette.exceptions import HTTPException

from fewsight.cpu_limits import count_usable_cpus
from fewsight.imaging.decoding import open_multiframe_image
from fewsight.imaging.grouping import AmbiguousCasesError
from fewsight.imaging.multiframe import NotAnImageError, UnreadableImageError
from fewsight.inference.frames import SourceImage, read_frame, read_group
from fewsight.inference.inputs import ModelInput
from fewsight.inference.overlay import downscale_image
from fewsight.inference.predictor import Predictor
from fewsight.inference.results import FramePrediction, Prediction
from fewsight.inference.sources import InputGroup, InputItem, group_inputs
from fewsight.inference.volumes import grade_frames
from fewsight.serving.batcher import DynamicBatcher
from fewsight.serving.responses import MAX_PREVIEW_SIDE, GroupResult, Previews, render_previews
from fewsight.serving.uploads import build_image_limit_error

MAX_SHORT_REQUEST_IMAGES = 8
MAX_PENDING_GROUPS = 8  # of one request on a CPU, decoded but not yet reported
PreviewMode = Literal["none", "all", "key_frame"]  # "key_frame" has no overlays
_DeferredResult = Callable[[], GroupResult]  # blocks until the group's predictions are ready


class Progress(NamedTuple):
    """The number of a request's images that have been decoded."""

    completed_count: int
    total_count: int


class _RequestCancelledError(Exception):
    """The client disconnected, or the request's result stream was closed."""


@dataclass(kw_only=True)
class _RequestJob:
    preview_mode: PreviewMode
    emit_event: Callable[[GroupResult | Progress], object]  # thread-safe
    groups: list[InputGroup] = field(default_factory=list)
    total_count: int = 0  # images
    completed_count: int = 0
    progress_lock: Lock = field(default_factory=Lock)
    cancelled: Event = field(default_factory=Event)


class InferenceWorkerPool:
    """Decodes and predicts the uploads of concurrent requests.

    Args:
        predictor: The model.
        max_images: The maximum number of images or frames in one request.
        on_batch: Called with the size of each batch of a per-image model.
    """

    def __init__(
        self, predictor: Predictor, max_images: int, on_batch: Callable[[int], None]
    ) -> None:
        self._predictor = predictor
        self._metadata = predictor.metadata
        self._max_images = max_images
        self._batcher = DynamicBatcher(predictor, on_batch)
        thread_count = min(8, max(2, count_usable_cpus() // 2))  # each holds one full-size image
        short_request_count = thread_count
        self._max_pending_groups = MAX_PENDING_GROUPS
        self._short_decoder_pool = self._long_decoder_pool = None
        if predictor.decoder_count > 1:
            # One batch fills while another runs, from many requests or from one.
            short_request_count = self._max_pending_groups = 2 * predictor.batch_size
            self._short_decoder_pool = ThreadPoolExecutor(predictor.decoder_count, "decoder")
            self._long_decoder_pool = ThreadPoolExecutor(predictor.decoder_count, "decoder")
        self._short_request_pool = ThreadPoolExecutor(short_request_count, "request")
        self._long_request_pool = ThreadPoolExecutor(thread_count, "request")

    async def stream_results(
        self, items: Sequence[InputItem], preview_mode: PreviewMode, disconnect: asyncio.Future
    ) -> AsyncGenerator[GroupResult | Progress]:
        """Yield each group's result in upload order, with progress events for a long request.

        Args:
            items: The request's files or arrays.
            preview_mode: Which frames get previews. A case has them only for its key frame.
            disconnect: Completes when the client disconnects. That cancels the remaining work, as
                does closing this generator.
        """
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[GroupResult | Progress | None]()  # None ends the stream
        job = _RequestJob(
            preview_mode=preview_mode,
            emit_event=lambda event: loop.call_soon_threadsafe(events.put_nowait, event),
        )
        disconnect.add_done_callback(lambda _: job.cancelled.set())
        future: asyncio.Future = loop.run_in_executor(
            self._short_request_pool, self._start_job, items, job
        )
        try:
            is_finished = await future
            if not is_finished:
                future = loop.run_in_executor(
                    self._long_request_pool, self._run_job, job, self._long_decoder_pool
                )
            future.add_done_callback(lambda _: events.put_nowait(None))
            disconnect.add_done_callback(lambda _: events.put_nowait(None))
            while event := await events.get():
                yield event
            if not disconnect.done():
                await future
        finally:
            job.cancelled.set()
            future.cancel()

    def close(self) -> None:
        """Cancel the queued jobs and wait for all threads to stop."""
        request_pools = self._short_request_pool, self._long_request_pool
        decoder_pools = self._short_decoder_pool, self._long_decoder_pool
        for pool in filter(None, (*request_pools, *decoder_pools)):
            pool.shutdown(cancel_futures=True)
        self._batcher.close()

    def _start_job(self, items: Sequence[InputItem], job: _RequestJob) -> bool:
        """Count and group the images. If the request is short, run it and return True."""
        job.total_count = sum(map(_count_frames, items))
        if job.total_count > self._max_images:
            raise build_image_limit_error(self._max_images)
        try:
            job.groups = list(group_inputs(items, self._metadata.grouping, self._metadata.classes))
        except AmbiguousCasesError as error:
            raise HTTPException(422, str(error)) from None
        is_short = job.total_count <= MAX_SHORT_REQUEST_IMAGES
        if is_short:
            self._run_job(job, self._short_decoder_pool)
        return is_short

    def _run_job(self, job: _RequestJob, decoder_pool: ThreadPoolExecutor | None) -> None:
        """Decode each group while the previous ones are still in the model."""
        pending: list[_DeferredResult] = []
        with suppress(_RequestCancelledError):
            for group in job.groups:
                if decoder_pool:
                    future = decoder_pool.submit(self._start_group, group, job)
                    pending.append(partial(_wait_for_result, future))
                else:
                    pending.append(self._start_group(group, job))
                if len(pending) > self._max_pending_groups:
                    job.emit_event(pending.pop(0)())
            for get_result in pending:
                job.emit_event(get_result())

    def _start_group(self, group: InputGroup, job: _RequestJob) -> _DeferredResult:
        if job.cancelled.is_set():
            raise _RequestCancelledError
        try:
            if self._metadata.grouping.is_pooled:
                return self._predict_case(group, job)
            return self._submit_frames(group, job)
        except UnreadableImageError as error:
            # Copy the error without its traceback, which references the pixels.
            failure = GroupResult(group, error=type(error)(str(error)))
            return lambda: failure

    def _decode_group(self, group: InputGroup, job: _RequestJob) -> Iterator[SourceImage]:
        try:
            for image in read_group(group, self._metadata.reading):
                if job.cancelled.is_set():
                    raise _RequestCancelledError
                yield image
                with job.progress_lock:
                    job.completed_count += 1
                    if job.total_count > MAX_SHORT_REQUEST_IMAGES:
                        job.emit_event(Progress(job.completed_count, job.total_count))
        except NotAnImageError as error:  # `predict` skips it, but every upload needs a result
            raise UnreadableImageError(str(error)) from None

    def _predict_case(self, group: InputGroup, job: _RequestJob) -> _DeferredResult:
        """Bypass the batcher, because a case model pools all images of a batch."""
        images = self._decode_group(group, job)
        predictions = list(self._predictor.predict_cases([(group.name, images)]))
        result = GroupResult(group, predictions)
        if job.preview_mode != "none":
            result.previews[0] = self._render_frame_previews(group, predictions[0], job)
        return lambda: result

    def _submit_frames(self, group: InputGroup, job: _RequestJob) -> _DeferredResult:
        futures: list[Future[FramePrediction]] = []
        previews = {}
        series_error: UnreadableImageError | None = None
        max_in_flight = self._predictor.batch_size * self._predictor.worker_count
        unrendered: deque[tuple[int, Image.Image]] = deque()

        def render_pending_previews(keep_count: int) -> None:
            while len(unrendered) > keep_count:
                index, preview = unrendered.popleft()
                prediction = futures[index].result().prediction
                previews[index] = render_previews(preview, prediction, job.preview_mode == "all")

        def decode_images() -> Iterator[SourceImage]:
            nonlocal series_error
            try:
                yield from self._decode_group(group, job)
            except UnreadableImageError as error:
                if not futures or not group.items[0].series_position:
                    raise
                series_error = type(error)(str(error))  # without its traceback

        for name, image, origin in decode_images():
            model_input = ModelInput.from_image(name, image, self._metadata, origin)
            futures.append(self._batcher.submit_image(model_input))
            is_only_frame = origin.volume_position.frame_count == 1
            if job.preview_mode == "all" or (job.preview_mode == "key_frame" and is_only_frame):
                unrendered.append((len(futures) - 1, downscale_image(image, MAX_PREVIEW_SIDE)))
            if len(futures) > max_in_flight:  # one volume must not fill the shared queue
                futures[-max_in_flight - 1].result()
                render_pending_previews(keep_count=max_in_flight)

        def get_result() -> GroupResult:
            render_pending_previews(keep_count=0)
            frames = [future.result() for future in futures]
            predictions = grade_frames(group.name, frames, self._metadata, not series_error)
            if job.preview_mode == "key_frame" and not previews:
                index = predictions[0].volume.key_frame if predictions[0].volume else 0
                previews[index] = self._render_frame_previews(group, predictions[index], job)
            return GroupResult(group, predictions, previews, series_error)

        return get_result

    def _render_frame_previews(
        self, group: InputGroup, prediction: Prediction, job: _RequestJob
    ) -> Previews:
        image = read_frame(group, prediction.origin, self._metadata.reading)
        return render_previews(image, prediction, job.preview_mode == "all")


def _wait_for_result(future: Future[_DeferredResult]) -> GroupResult:
    return future.result()()


def _count_frames(item: InputItem) -> int:
    with suppress(UnreadableImageError), open_multiframe_image(item.content, item.name) as image:
        return image.frame_count
    return 1  # the error is raised again, and reported, when the item is decoded
