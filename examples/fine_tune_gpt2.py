"""Fine-tunes the pretrained distilgpt2 privately, in full or with LoRA.

Each paragraph of a text is one example, and one in ten is held out. The text is Python's own
reference manual, or the --text file. It needs transformers, and peft for --lora.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchlot


def split_paragraphs(text: str) -> list[str]:
    # The guarantee covers one dataset index, so duplicate paragraphs are removed.
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in re.split(r"\n\s*\n", text))
    return [paragraph for paragraph in paragraphs if len(paragraph.split()) >= 5]


def compute_losses(model: nn.Module, data: list[Tensor]) -> Tensor:
    token_ids, attention_mask = data
    logits = model(input_ids=token_ids, attention_mask=attention_mask, use_cache=False).logits
    labels = token_ids.masked_fill(attention_mask == 0, -100)
    return torchlot.token_cross_entropy(logits, labels, shift=True)


@torch.no_grad()
def compute_mean_loss(model: nn.Module, dataset: TensorDataset, device: str) -> float:
    batches = torch.utils.data.DataLoader(dataset, batch_size=16)
    losses = [compute_losses(model, [column.to(device) for column in data]) for data in batches]
    return torch.cat(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=32, help="maximum length of an example")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=float, default=0.5)
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    text = (
        arguments.text.read_text(encoding="utf-8-sig")
        if arguments.text
        else "\n\n".join(topics.values())
    )
    paragraphs = split_paragraphs(text)
    if len(paragraphs) < 2 * arguments.batch_size:
        parser.error(f"the text has {len(paragraphs)} paragraphs, fewer than 2 * --batch-size")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(
        paragraphs,
        padding="max_length",
        truncation=True,
        max_length=arguments.tokens,
        return_tensors="pt",
    )
    is_held_out = torch.arange(len(paragraphs)) % 10 == 0
    train, held_out = (
        TensorDataset(tokens["input_ids"][row_mask], tokens["attention_mask"][row_mask])
        for row_mask in (~is_held_out, is_held_out)
    )

    # The model loads in evaluation mode, which is kept: the noise already regularizes it.
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
        model = get_peft_model(model, config)
    trainable_parameters = [param for param in model.parameters() if param.requires_grad]

    sampler = torchlot.PoissonSampler(len(train), arguments.batch_size)
    trainer = torchlot.DPTrainer(
        model,
        torch.optim.Adam(trainable_parameters, lr=2e-3 if arguments.lora else 2e-4),
        compute_losses,
        torchlot.DataLoader(train, sampler, padding_multiple=4),
        max_grad_norm=0.1,
        epsilon=arguments.epsilon,
        delta=1e-5,
        epochs=arguments.epochs,
        microbatch_size=16,
    )
    parameter_count = sum(param.numel() for param in trainable_parameters)
    print(f"{parameter_count:,} parameters, {len(train):,} paragraphs")
    initial_loss = compute_mean_loss(model, held_out, arguments.device)
    trainer.fit()
    final_loss = compute_mean_loss(model, held_out, arguments.device)
    print(
        f"held-out loss {initial_loss:.3f} -> {final_loss:.3f}, at epsilon {trainer.epsilon():.2f}"
    )


if __name__ == "__main__":
    main()
