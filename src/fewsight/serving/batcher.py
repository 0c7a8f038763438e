"""Dynamic batching: worker threads that run the model on the queued images."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, Queue
from threading import Thread

from fewsight.inference.inputs import ModelInput
from fewsight.inference.predictor import Predictor
from fewsight.inference.results import FramePrediction

_Job = tuple[ModelInput, Future[FramePrediction]]


class DynamicBatcher:
    """Batches the images that arrive while the model is busy. It never waits for a batch to fill.

    Args:
        predictor: A per-image model. Its `worker_count` is the number of threads.
        on_batch: Called with the size of each batch, before the batch runs.
    """

    def __init__(self, predictor: Predictor, on_batch: Callable[[int], None]) -> None:
        self._predictor = predictor
        self._on_batch = on_batch
        queue_size = 4 * predictor.batch_size * predictor.worker_count
        self._jobs: Queue[_Job | None] = Queue(maxsize=queue_size)  # None stops the workers
        self._workers = [
            Thread(target=self._run_worker, daemon=True) for _ in range(predictor.worker_count)
        ]
        for worker in self._workers:
            worker.start()

    def submit_image(self, image: ModelInput) -> Future[FramePrediction]:
        """Queue `image`. Blocks while the queue is full, so that decoding cannot exhaust memory."""
        future: Future[FramePrediction] = Future()
        future.set_running_or_notify_cancel()  # so that a caller cannot cancel it during its batch
        self._jobs.put((image, future))
        return future

    def close(self) -> None:
        """Finish the submitted images and stop the workers."""
        self._jobs.put(None)
        for worker in self._workers:
            worker.join()

    def _run_worker(self) -> None:
        while True:
            entries = [self._jobs.get()]
            with suppress(Empty):
                while len(entries) < self._predictor.batch_size:
                    entries.append(self._jobs.get_nowait())
            if jobs := [entry for entry in entries if entry]:
                self._run_batch(jobs)
            if len(jobs) < len(entries):
                self._jobs.put(None)  # pass the stop sentinel to the next worker
                return

    def _run_batch(self, jobs: list[_Job]) -> None:
        inputs, futures = zip(*jobs, strict=True)
        self._on_batch(len(inputs))
        try:
            predictions = self._predictor.predict_batch(inputs)
        except Exception as error:  # such as out of GPU memory: fail the batch, keep the worker
            for future in futures:
                future.set_exception(error)
        else:
            for future, prediction in zip(futures, predictions, strict=True):
                future.set_result(prediction)
