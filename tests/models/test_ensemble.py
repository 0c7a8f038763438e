from types import SimpleNamespace

import torch

from fewsight.models.ensemble import TokenHeadEnsemble
from fewsight.models.head import TokenHead
from fewsight.models.roi import RoiExtractor, project_maps_to_image


@torch.no_grad()
def test_merged_heads_give_each_members_logits_in_order_and_their_summed_evidence():
    torch.manual_seed(0)
    blocks = [7, 6, 7, 6, 7]
    heads = [TokenHead(8, 3, 5, pooling_grid_size) for pooling_grid_size in (2, 2, 1, 2, 2)]
    for head in heads:
        for tensor in head.state_dict().values():
            tensor.normal_()
    tokens = {block: torch.randn(2, 16, 8) for block in (6, 7)}
    extractor = RoiExtractor(4, "whole")
    backbone = SimpleNamespace(output_blocks=[6, 7], grid_size=4)
    ensemble = TokenHeadEnsemble(extractor, backbone, heads, blocks)
    ensemble.cached_tokens = list(tokens.values())
    images = torch.zeros(2, 4, 4, 3, dtype=torch.uint8)
    logits, maps, _ = ensemble(images)

    members = [(head, tokens[block]) for head, block in zip(heads, blocks, strict=True)]
    expected_logits = torch.stack([head(head_tokens) for head, head_tokens in members])
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=1e-4)
    evidence = sum(head.forward_with_evidence(head_tokens)[1] for head, head_tokens in members)
    centred = (evidence - evidence.mean(1, keepdim=True)).mT.reshape(2, 3, 4, 4)
    expected_maps = project_maps_to_image(centred, extractor(images)[1], 16)
    torch.testing.assert_close(maps, expected_maps, atol=1e-4, rtol=1e-4)
