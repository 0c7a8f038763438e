"""Parameters of the recipes, their search spaces and meta-training."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from fewsight.config.schema import Section

ADAPTER_MODES = ("auto", "none", "source")

Hyperparameters = dict[str, Any]  # one trial's sample from a search space
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
type Choices[T] = Annotated[
    list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
]
type Colour[T] = Annotated[list[T], Field(min_length=3, max_length=3)]


class Range(Section):
    """A continuous search interval, log-uniform by default."""

    low: Positive
    high: Positive
    log: bool = True

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) must not exceed high ({self.high}).")
        return self


NumericDimension = Annotated[
    Annotated[Range, Tag("range")] | Annotated[Choices[NonNegative], Tag("choices")],
    Discriminator(lambda v: "range" if isinstance(v, dict | Range) else "choices"),
]
Dimension = Range | list[Any]


class TokenSpace(Section):
    """The search space of the `tokens` recipe."""

    block: Choices[Annotated[int, Field(ge=1)]] = [6, 7, 8]
    spread: Choices[Literal[1, 2, 4]] = [2]
    rate: NumericDimension = Range(low=0.003, high=0.008)
    decay: NumericDimension = Range(low=0.5, high=3.0)
    dropout: Choices[Annotated[float, Field(ge=0, lt=1)]] = [0.3, 0.4, 0.5]


class TokensParams(Section):
    """The `tokens` section: heads on a frozen backbone."""

    trunk: str = "vit_small_patch14_dinov2.lvd142m"
    weights: str | None = None  # a safetensors file, in place of the download
    adapter: str = Field("auto", min_length=1)  # one of ADAPTER_MODES, or a file
    size: int | None = Field(None, ge=32, le=1024)  # 224, or 448 for large photographs
    mean: Colour[float] | None = None  # of the backbone's inputs; defaults to timm's
    std: Colour[Positive] | None = None
    crop: bool = True
    contrast: float = Field(3, ge=1, le=10)  # gain on a photograph's detail; 1 is no change
    views: int | None = Field(None, ge=1, le=32)
    prune: bool = True  # train on a quarter of a large photograph's tokens
    hidden: int = Field(64, ge=1, le=4096)
    epochs: int = Field(20, ge=1, le=1000)
    space: TokenSpace = TokenSpace()

    @field_validator("adapter", mode="before")
    @classmethod
    def _normalize_adapter(cls, value: Any) -> Any:
        if value is None or value is False:  # YAML's null and false
            return "none"
        if isinstance(value, str) and value.strip().lower() in ADAPTER_MODES:
            return value.strip().lower()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @property
    def adapter_reference(self) -> str | None:
        """The value of `adapter` if it names a file or a packaged adapter."""
        return None if self.adapter in ADAPTER_MODES else self.adapter


class FinetuneSpace(Section):
    """The search space of the `finetune` recipe."""

    rate: NumericDimension = Range(low=0.0002, high=0.002)
    decay: NumericDimension = Range(low=0.001, high=0.1)


class FinetuneParams(Section):
    """The `finetune` section: training of a whole network."""

    model: str = "resnet18.a1_in1k"  # any timm model, or conv4
    pretrained: bool = True
    weights: str | None = None
    size: int | None = Field(None, ge=16, le=1024)  # 84 for conv4, else 224
    grey: bool = False
    augment: bool = True
    batch: int = Field(16, ge=2, le=4096)
    epochs: int = Field(20, ge=1, le=1000)
    space: FinetuneSpace = FinetuneSpace()


class MamlSpace(Section):
    """The search space of the `maml` recipe."""

    rate: NumericDimension = Range(low=0.0005, high=0.005)  # of the outer loop


class MamlParams(Section):
    """The `maml` section: episodic fine-tuning, with the episode shape and flags of `meta`."""

    network: Literal["tokens", "conv4"] = "tokens"
    size: int = Field(56, ge=16, le=1024)  # of Conv4's images
    epochs: int | None = Field(None, ge=1, le=1000)  # 20 for token heads, and 100 for Conv4
    tasks: int = Field(4, ge=1, le=256)
    space: MamlSpace = MamlSpace()


class MetaParams(Section):
    """The `meta` section: learning from a source set. A null flag follows `method`."""

    method: Literal["auto", "maml++", "maml", "pretrain", "none"] = "auto"
    epochs: int = Field(40, ge=1, le=100_000)
    batches: int = Field(1, ge=1)
    tasks: int = Field(2, ge=1, le=256)
    ways: int = Field(4, ge=2)
    shots: int = Field(3, ge=1)
    queries: int = Field(3, ge=1)
    steps: int = Field(3, ge=1, le=100)
    inner_rate: Positive | None = None  # 0.3 for token heads, and 0.01 for Conv4
    outer_rate: Positive = 0.003
    pretrain_rate: Positive = 0.001
    adapter_steps: int = Field(300, ge=1, le=100_000)  # for tokens.adapter "source"
    head: Literal["shared", "per_class"] = "shared"
    multi_step_loss: bool | None = None
    order_annealing: bool | None = None
    per_step_statistics: bool | None = None
    per_step_affine: bool | None = None
    learned_rates: bool | None = None
    cosine_annealing: bool | None = None


class ComputeParams(Section):
    """The `compute` section: device, precision and executor."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    executor: Literal["local", "ray"] = "local"


class RecipeParams(Section):
    """All parameters that determine how an architecture is built and trained."""

    name: Literal["tokens", "finetune", "maml"] = "tokens"
    tokens: TokensParams = TokensParams()
    finetune: FinetuneParams = FinetuneParams()
    maml: MamlParams = MamlParams()
    meta: MetaParams = MetaParams()

    @property
    def uses_tokens(self) -> bool:
        """Whether the recipe trains heads on a frozen backbone."""
        return self.name == "tokens" or (self.name == "maml" and self.maml.network == "tokens")

    @property
    def uses_pseudo_labels(self) -> bool:
        """Whether the recipe learns from unlabelled images."""
        return self.name == "tokens"

    @property
    def method(self) -> str:
        """`meta.method`, with "auto" resolved to MAML++ if the network is small enough."""
        is_timm = self.name == "finetune" and self.finetune.model != "conv4"
        if self.meta.method == "auto":
            return "pretrain" if is_timm else "maml++"
        return self.meta.method

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.name == "maml" and self.method == "pretrain":
            raise ValueError('recipe "maml" needs meta.method "maml++", "maml" or "none".')
        if self.name == "finetune" and self.finetune.model != "conv4" and "maml" in self.method:
            raise ValueError('a timm model takes meta.method "pretrain" or "none".')
        return self

    def dump_active_sections(self, has_source: bool) -> dict[str, Any]:
        """Return the sections that this recipe reads, without machine-specific paths."""
        sections = {"name", self.name}
        if self.uses_tokens:
            sections.add("tokens")
        if has_source or self.name == "maml":
            sections.add("meta")
        token_paths = {"weights", "adapter"} if self.tokens.adapter_reference else {"weights"}
        return self.model_dump(
            include=sections, exclude={"tokens": token_paths, "finetune": {"weights"}}
        )

    def with_adapter(self, reference: str | None) -> Self:
        """Return a copy whose `tokens.adapter` is `reference`, or "none"."""
        tokens = self.tokens.model_copy(update={"adapter": reference or "none"})
        return self.model_copy(update={"tokens": tokens})
