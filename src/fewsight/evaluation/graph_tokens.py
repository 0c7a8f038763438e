"""The backbone's tokens from an exported model, so that a test image needs only one pass.

The baseline selection rules score other heads on the tokens that the test run has computed. These
may come from an 8-bit backbone, so they are kept apart from the training cache.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fewsight.files import compute_bytes_digest, write_arrays
from fewsight.inference.metadata import INPUT_NAME, TOKENS_PREFIX
from fewsight.inference.predictor import Predictor
from fewsight.inference.session import open_session

# Receives an image (size, size, 3), and its tokens (positions, embed_dim) by tensor name.
_TokenCallback = Callable[[np.ndarray, Mapping[str, np.ndarray]], None]


class _TokenSession:
    """A session that also passes each image's tokens to `on_tokens`, while that is set."""

    def __init__(self, session: Any, token_names: Sequence[str]) -> None:
        self._session = session
        self._token_names = token_names
        self.on_tokens: _TokenCallback | None = None
        self.get_modelmeta = session.get_modelmeta
        self.get_providers = session.get_providers

    def run(self, output_names: Sequence[str], feed: Mapping[str, np.ndarray]) -> Any:
        if not (on_tokens := self.on_tokens):
            return self._session.run(output_names, feed)
        outputs = self._session.run([*output_names, *self._token_names], feed)
        for pixels, *tokens in zip(feed[INPUT_NAME], *outputs[len(output_names) :], strict=True):
            on_tokens(pixels, dict(zip(self._token_names, tokens, strict=True)))
        return outputs[: len(output_names)]


class TokenPredictor(Predictor):
    """A `Predictor` that can cache the tokens of the images that it predicts.

    Attributes:
        token_blocks: The blocks whose tokens the model has. Empty if it has no frozen backbone.
    """

    token_blocks: frozenset[int] = frozenset()
    _cache_directory: Path

    @contextmanager
    def cache_tokens(self, directory: Path) -> Iterator[None]:
        """Within the context, store each predicted image's tokens in `directory`."""
        if not self.token_blocks or self.metadata.findings:  # findings have no baseline rules
            yield
            return
        self._cache_directory = directory
        self._session.on_tokens = self._write_tokens
        try:
            yield
        finally:
            self._session.on_tokens = None

    def load_tokens(self, pixels: np.ndarray) -> dict[int, np.ndarray]:
        """Return float16 tokens (positions, embed_dim) by block. Call it within `cache_tokens`.

        Args:
            pixels: uint8, shape (size, size, 3). The model runs on them if they are not cached.
        """
        if not (path := self._get_entry_path(pixels)).exists():
            self.run_graph(pixels[None])
        with np.load(path) as entry:
            return {block: entry[f"{TOKENS_PREFIX}{block}"] for block in self.token_blocks}

    def _open_session(self, model_path: Path, device: str, worker_count: int) -> Any:
        try:
            model = onnx.load_model_from_string(model_path.read_bytes())
        except Exception:  # protobuf's error; ONNX Runtime then reports the corrupt file
            model = onnx.ModelProto()
        tensors = [
            value for value in model.graph.value_info if value.name.startswith(TOKENS_PREFIX)
        ]
        if not tensors:
            return super()._open_session(model_path, device, worker_count)
        names = [tensor.name for tensor in tensors]
        self.token_blocks = frozenset(int(name.removeprefix(TOKENS_PREFIX)) for name in names)
        model.graph.output.extend(tensors)
        return _TokenSession(open_session(model.SerializeToString(), device, worker_count), names)

    def _write_tokens(self, pixels: np.ndarray, tokens: Mapping[str, np.ndarray]) -> None:
        arrays = {name: values.astype(np.float16) for name, values in tokens.items()}
        write_arrays(self._get_entry_path(pixels), **arrays)

    def _get_entry_path(self, pixels: np.ndarray) -> Path:
        digest = compute_bytes_digest(pixels.tobytes())
        return self._cache_directory / f"{self.model_id}-{self.provider}-{digest}.npz"
