"""The routes that only the web page uses. page/requests.js is their client."""

import asyncio
import base64
import io
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from PIL import Image
from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from fewsight.files import compute_json_digest
from fewsight.imaging import discovery
from fewsight.imaging.decoding import (
    HEADER_BYTES,
    DecodeOptions,
    collapse_grey_channels,
    read_frames,
)
from fewsight.imaging.grouping import AmbiguousCasesError
from fewsight.imaging.multiframe import UnreadableImageError
from fewsight.inference.overlay import OVERLAY_SUFFIX
from fewsight.inference.sources import HEATMAP_REASON, InputItem, describe_inputs, find_series_key
from fewsight.serving.cards import build_card
from fewsight.serving.service import REQUEST_ID_HEADER, ActiveRequest, PredictionService
from fewsight.serving.worker_pool import Progress

MAX_FRAMES_PER_REQUEST = 64
MAX_CONCURRENT_FRAME_REQUESTS = 2  # each holds one full-size image
MAX_LOSSLESS_PIXELS = 2_000_000  # a larger frame would take about a second to encode as PNG

PageEvent = dict[str, object]  # one line of a response


def create_page_router(service: PredictionService) -> APIRouter:
    """Return the page's routes, which the OpenAPI description omits."""
    router = APIRouter(include_in_schema=False)
    decoder_slots = asyncio.Semaphore(MAX_CONCURRENT_FRAME_REQUESTS)

    @router.post("/skip-reasons")
    async def list_skip_reasons(request: Request) -> list[str]:
        """Return why each file name in the JSON body is ignored, or "", before any upload."""
        with service.limiter.admit_request(request) as body:
            names = _parse_json(list[str], await body.read_bytes(), "The body")
            return await asyncio.to_thread(_find_name_skip_reasons, names)

    @router.post("/cards")
    async def stream_cards(
        request: Request,
        model: str | None = None,
        model_id: str | None = None,
        defer_series: bool = False,
    ) -> Response:
        """Stream the model's id, and then each card, with progress events in between.

        Args:
            request: A form of files, whose names are percent-encoded.
            model: The model's name. The default is the first model.
            model_id: The version for which the page grouped the files. Another predicts nothing.
            defer_series: If the first file is part of a DICOM series, return only that series' key.
        """

        async def generate_events() -> AsyncGenerator[PageEvent]:
            async with service.open_request(request, model) as active:
                response.headers[REQUEST_ID_HEADER] = active.id  # sent with the first event
                uploads = await active.body.read_uploads("upload")
                uploads = [replace(upload, name=unquote(upload.name)) for upload in uploads]
                yield {"model": active.model.identity.model_id}
                if model_id not in (None, active.model.identity.model_id):
                    return
                if defer_series and (key := await asyncio.to_thread(find_series_key, uploads[0])):
                    yield {"series": compute_json_digest(key)}
                    return
                async for event in _predict_uploads(active, uploads):
                    yield event

        response = _JsonLinesResponse(generate_events())
        return response

    @router.post("/frames")
    async def stream_frames(
        request: Request,
        index: Annotated[list[NonNegativeInt], Query(max_length=MAX_FRAMES_PER_REQUEST)],
        reading: str,
    ) -> Response:
        """Stream each frame `index` of the body at full resolution, with the options `reading`."""
        decode_options = _parse_json(DecodeOptions, reading, "The parameter `reading`")

        async def generate_events() -> AsyncGenerator[PageEvent]:
            with service.limiter.admit_request(request) as body:
                frames = read_frames(await body.read_bytes(), "The file", index, decode_options)
                images = (_encode_frame(frame.image) for frame in frames)
                async with decoder_slots:
                    for frame_index in index:
                        yield {"index": frame_index, "image": await asyncio.to_thread(next, images)}
                        if await request.is_disconnected():
                            break

        return _JsonLinesResponse(generate_events())

    return router


async def _predict_uploads(
    active: ActiveRequest, uploads: Sequence[InputItem]
) -> AsyncIterator[PageEvent]:
    metadata = active.model.predictor.metadata
    upload_indices = []
    for upload_index, upload in enumerate(uploads):
        if reason := _find_content_skip_reason(upload):
            yield {"ignored": reason, "upload_index": upload_index}
        else:
            upload_indices.append(upload_index)
    items = [uploads[upload_index] for upload_index in upload_indices]
    try:
        records = await asyncio.to_thread(
            describe_inputs, items, metadata.grouping, metadata.classes
        )
    except AmbiguousCasesError as error:
        raise HTTPException(422, str(error)) from None
    async for event in active.stream_results(items, "key_frame"):
        if isinstance(event, Progress):
            yield {"progress": event}
        else:
            card = await asyncio.to_thread(build_card, event, metadata, records, upload_indices)
            yield {"card": card.model_dump(mode="json")}


def _find_name_skip_reasons(names: Sequence[str]) -> list[str]:
    """Return the reason for which `predict` would skip each name in a directory, or ""."""
    paths = list(map(PurePosixPath, names))
    # As in `predict`, the selected directory itself is always searched.
    output_directories = {
        path.parent for path in paths if path.name == discovery.OUTPUT_MARKER and path.parts[2:]
    }

    def find_reason(path: PurePosixPath) -> str:
        is_marker = path.name == discovery.SYNTHETIC_MARKER
        if is_marker or any(map(discovery.is_hidden_name, path.parts[1:] or path.parts)):
            return discovery.HIDDEN_REASON
        if not output_directories.isdisjoint(path.parents):
            return discovery.OUTPUT_DIRECTORY_REASON
        return HEATMAP_REASON if path.name.endswith(OVERLAY_SUFFIX) else ""

    return list(map(find_reason, paths))


def _find_content_skip_reason(upload: InputItem) -> str:
    """Return why a file in a directory is not an image, or "". Any other file gets a card."""
    if "/" not in upload.name or not isinstance(upload.content, bytes):
        return ""
    header = upload.content[:HEADER_BYTES]
    return discovery.find_format_skip_reason(PurePosixPath(upload.name), header)


def _parse_json[T](value_type: type[T], text: str | bytes, description: str) -> T:
    try:
        return TypeAdapter(value_type).validate_json(text)
    except ValidationError as error:
        raise HTTPException(400, f"{description} is invalid: {error.errors()[0]['msg']}.") from None


def _encode_frame(image: Image.Image) -> str:
    """Return a data URI with no metadata: PNG for a scan, and JPEG for a large photograph."""
    image = collapse_grey_channels(image)
    image.info.clear()
    buffer = io.BytesIO()
    is_lossless = image.width * image.height <= MAX_LOSSLESS_PIXELS
    if is_lossless:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.save(buffer, "JPEG", quality=95, subsampling=0)
    media_type = "image/png" if is_lossless else "image/jpeg"
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"


class _JsonLinesResponse(StreamingResponse):
    """Streams events whose generator reads the request. An error becomes an `error` event.

    Unlike its base class, it never calls `receive`. It sends its headers only after the first line
    is ready, by which time the upload has been read.
    """

    def __init__(self, events: AsyncGenerator[PageEvent]) -> None:
        super().__init__((), media_type="application/x-ndjson")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def prepend_line(first_line: str) -> AsyncIterator[str]:
            yield first_line
            async for line in lines:
                yield line

        async with aclosing(self._events), aclosing(self._generate_lines()) as lines:
            self.body_iterator = prepend_line(await anext(lines))
            await self.stream_response(send)

    async def _generate_lines(self) -> AsyncGenerator[str]:
        try:
            async for event in self._events:
                yield json.dumps(event) + "\n"
        except HTTPException as error:
            yield json.dumps({"error": error.detail, "status": error.status_code}) + "\n"
        except UnreadableImageError as error:
            yield json.dumps({"error": str(error), "status": 400}) + "\n"
