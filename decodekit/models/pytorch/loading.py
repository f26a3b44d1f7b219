"""Load a checkpoint into torch."""

from decodekit.models import hub
from decodekit.models.checkpoint import Checkpoint
from decodekit.models.pytorch import tuning
from decodekit.models.pytorch.model import TorchModel


def load(source: Checkpoint) -> TorchModel:
    config, tokenizer = hub.fetch_config(source), hub.fetch_tokenizer(source)
    hf_model = hub.fetch_weights(source, config).to(source.device)
    if source.tune:
        source.report("Preparing the weights")
        tuning.tune(hf_model)
    return TorchModel(hf_model, tokenizer, source.name, source)
