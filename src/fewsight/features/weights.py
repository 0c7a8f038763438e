"""Resolution of pretrained weights from a configured file, the local cache or a download."""

from pathlib import Path

from fewsight.errors import FewsightError
from fewsight.workspace import resolve_workspace_path

WEIGHTS_FILENAME = "model.safetensors"
MAX_TIMEOUT_SECONDS = 24 * 3600
DINOV2 = {  # name: (embed_dim, depth)
    f"vit_{size}_patch14{variant}_dinov2.lvd142m": shape
    for size, shape in {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}.items()
    for variant in ("", "_reg4")
}
# Any other timm model comes from its repository's main branch.
REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "timm/vit_large_patch14_dinov2.lvd142m": "4741e1cafbf45415e77074bb0cb42dba76c8684a",
    "timm/vit_large_patch14_reg4_dinov2.lvd142m": "f3c408e77602bb412aa65fb03dfa0d5f95cb3832",
}


def resolve_weights_file(repository: str, override: str | None, parameter_name: str) -> Path:
    """Return the path of a model's weights. Cached weights are not checked for updates.

    Args:
        repository: Hugging Face repository id.
        override: Path of a local file to use instead, or None.
        parameter_name: The params.yaml key of `override`, for error messages.
    """
    if override:
        weights_path = resolve_workspace_path(override)
        if not weights_path.is_file():
            raise FewsightError(f"{parameter_name}: there is no file {override}.")
        return weights_path
    from huggingface_hub import try_to_load_from_cache

    revision = REVISIONS.get(repository, "main")
    cached = try_to_load_from_cache(repository, WEIGHTS_FILENAME, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    from huggingface_hub import constants, hf_hub_download

    # Users of slow mirrors set these to years, which overflows the client's call to `poll`.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT_SECONDS))
    try:
        return Path(hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision))
    except Exception as error:  # the hub client's errors have no common base
        raise FewsightError(
            f"The weights of {repository} are not cached, and the download failed: {error}\n"
            "A firewall must allow huggingface.co and *.hf.co.\n"
            f"On a connected machine, fetch https://huggingface.co/{repository}/resolve/{revision}/"
            f"{WEIGHTS_FILENAME}, copy it here, and name it as {parameter_name} in params.yaml "
            "(or `adapt --weights`)."
        ) from None
