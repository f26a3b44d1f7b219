"""What several of the backends' test files use."""

import torch


def uncached(hf, prefix):
    """The next token's logits, from one plain pass over the whole prefix."""
    ids, source = torch.tensor([prefix.ids()]), torch.tensor([prefix.prompt.source])
    inputs = (
        {"input_ids": source, "decoder_input_ids": ids} if source.numel() else {"input_ids": ids}
    )
    with torch.no_grad():
        return hf(**inputs, use_cache=False).logits[0, -1]


def logits(trace):
    return torch.cat([step.logits for step in trace.steps])
