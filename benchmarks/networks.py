"""PyTorch models for the backend's tests and benchmarks, with inputs for them."""

import torch
import transformers

MINILM, GPT2, SMOLLM = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
)
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")


def tokens(batch, length):
    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1:, length * 3 // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def images(batch):
    return {
        "pixel_values": torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    }


def minilm(batch=1, length=128, dropout=0.0):
    options = dict.fromkeys(_DROPOUTS, dropout)
    return transformers.AutoModel.from_pretrained(MINILM, **options), tokens(batch, length)


def resnet(depth, batch=1):
    kind = transformers.AutoModelForImageClassification
    return kind.from_pretrained(f"microsoft/resnet-{depth}"), images(batch)


def vit(batch=1):
    kind = transformers.AutoModelForImageClassification
    return kind.from_pretrained("google/vit-base-patch16-224"), images(batch)


def language_model(name, batch=1, length=12, **options):
    net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return net, tokens(batch, length)


def loss_of(outputs):
    """A number that every element of the first output has a different part in."""
    first = outputs[0].flatten()
    return (first * torch.arange(first.numel()).remainder(7).sub(3)).mean()
