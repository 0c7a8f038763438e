"""Construction of ONNX nodes without tracing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators


class SubgraphBuilder:
    """Appends nodes and initializers to a graph, with unique names that start with `prefix`."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        """Append to `graph`."""
        self._graph = graph
        self._prefix = prefix

    def add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Append a node, and return the name of its output.

        Args:
            operator: The operator's type.
            inputs: Tensor names, or arrays, which become initializers.
            attributes: The node's attributes, and its `domain` if that is not the default.
        """
        return self._append_node(operator, inputs, 1, attributes)[0]

    def add_split(self, tensor: str, axis: int, count: int) -> list[str]:
        """Return the names of `count` equal parts of `tensor` along `axis`."""
        return self._append_node("Split", [tensor], count, {"axis": axis, "num_outputs": count})

    def add_reshape(self, tensor: str, *shape: int) -> str:
        """Return the name of `tensor` with `shape`, in which -1 is inferred."""
        return self.add_node("Reshape", tensor, np.array(shape, np.int64))

    def _append_node(
        self,
        operator: str,
        inputs: Sequence[str | np.ndarray],
        output_count: int,
        attributes: dict[str, Any],
    ) -> list[str]:
        name = f"{self._prefix}/{operator}_{len(self._graph.node)}"
        input_names = []
        for index, value in enumerate(inputs):
            if isinstance(value, str):
                input_names.append(value)
                continue
            input_names.append(f"{name}/input_{index}")
            self._graph.initializer.append(onnx.numpy_helper.from_array(value, input_names[-1]))
        output_names = [f"{name}/output_{index}" for index in range(output_count)]
        self._graph.node.append(
            onnx.helper.make_node(operator, input_names, output_names, name, **attributes)
        )
        return output_names
