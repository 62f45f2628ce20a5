"""Compares small instances of library architectures with the per-example reference."""

import copy

import peft
import pytest
import timm
import torch
import transformers
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import torchlot
from reference import (
    assert_close,
    compute_reference_sum,
    get_clipping_paths,
    make_trainer,
    measure_update,
)

VOCAB_SIZE, TOKEN_COUNT, RECORD_COUNT, BATCH_SIZE = 300, 8, 24, 4
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT_SIZES = SIZES | {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}


def make_texts():
    lengths = torch.randint(2, TOKEN_COUNT + 1, (RECORD_COUNT, 1))
    return [
        torch.randint(20, (RECORD_COUNT, TOKEN_COUNT)),
        (torch.arange(TOKEN_COUNT) < lengths).long(),
    ]


def make_images():
    return [torch.randn(RECORD_COUNT, 3, 16, 16), torch.randint(2, (RECORD_COUNT,))]


def next_token_loss(model, data):
    ids, mask = data
    logits = model(input_ids=ids, attention_mask=mask).logits
    return torchlot.token_cross_entropy(logits, ids.masked_fill(mask == 0, -100), shift=True)


def translation_loss(model, data):
    ids, mask = data
    logits = model(input_ids=ids, attention_mask=mask, decoder_input_ids=ids[:, :5]).logits
    return torchlot.token_cross_entropy(logits, ids[:, 1:6])


def sentence_loss(model, data):
    ids, mask = data
    return F.cross_entropy(model(ids, mask).logits, ids[:, 0] % 2, reduction="none")


def image_loss(model, data):
    output = model(data[0])
    return F.cross_entropy(getattr(output, "logits", output), data[1], reduction="none")


def make_gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**TEXT_SIZES, n_positions=TOKEN_COUNT)
    )


def make_llama():
    config = transformers.LlamaConfig(**TEXT_SIZES, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config)


def make_lora(**options):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj", "embed_tokens"], init_lora_weights=False, **options
    )
    return peft.get_peft_model(make_llama(), config)


def make_bert():
    config = transformers.BertConfig(**TEXT_SIZES, max_position_embeddings=TOKEN_COUNT)
    return transformers.BertForSequenceClassification(config)


def make_t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCAB_SIZE, **sizes)
    )


def make_vit():
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8)
    return transformers.ViTForImageClassification(config)


def make_resnet():
    model = timm.create_model(
        "resnet10t", num_classes=2, channels=(16, 16, 32, 32), zero_init_last=False
    )
    return torchlot.replace_batch_norm(model).train()


# Evaluation mode disables dropout, which the reference could not reproduce.
MODELS = {
    "gpt2": (lambda: make_gpt2().eval(), make_texts, next_token_loss),
    "llama": (make_llama, make_texts, next_token_loss),
    "lora": (make_lora, make_texts, next_token_loss),
    "bert": (lambda: make_bert().eval(), make_texts, sentence_loss),
    "t5": (lambda: make_t5().eval(), make_texts, translation_loss),
    "vit": (make_vit, make_images, image_loss),
    "resnet": (make_resnet, make_images, image_loss),
}


def make_model_trainer(model, columns, loss_fn, **options):
    return make_trainer(
        model,
        TensorDataset(*columns),
        loss_fn,
        batch_size=BATCH_SIZE,
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0),
        loader_options={"padding_multiple": 4},
        **options,
    )


@pytest.mark.parametrize("name", MODELS)
def test_matches_reference_over_several_steps(device, name):
    make_model, make_columns, loss_fn = MODELS[name]
    model, columns = make_model().to(device), make_columns()
    trainer = make_model_trainer(model, columns, loss_fn, noise_multiplier=0.0, max_grad_norm=0.5)
    trained = [p for p in model.parameters() if p.requires_grad]
    actual = []
    # Capture the gradient, because a difference of weights would add rounding error.
    trainer.optimizer.register_step_pre_hook(
        lambda *_: actual.append([BATCH_SIZE * p.grad for p in trained])
    )
    for step in range(3):
        data = [column[trainer.loader.sampler.batch(step)].to(device) for column in columns]
        expected = compute_reference_sum(model, loss_fn, data, 0.5)
        trainer.step()
        assert_close(actual[step], expected, tolerance=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_all_parameters_use_fast_path(device, name):
    make_model, make_columns, loss_fn = MODELS[name]
    data = [column[:TOKEN_COUNT].to(device) for column in make_columns()]
    assert set(get_clipping_paths(make_model().to(device).train(), loss_fn, data).values()) == {
        "fast"
    }


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_dropout_with_checkpointing_and_autocast(device):
    model = make_gpt2().to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer = make_model_trainer(model, make_texts(), next_token_loss, noise_multiplier=0.0)
    with torch.autocast(device.type, torch.bfloat16):
        assert all(update.any() and update.isfinite().all() for update in measure_update(trainer))


def test_transformers_mean_loss_is_rejected_with_fix():
    def loss_fn(model, data):
        return model(data[0], labels=data[0]).loss.expand(len(data[0]))

    model = make_gpt2()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(torchlot.PrivacyError, match="token_cross_entropy"):
        make_model_trainer(model, make_texts(), loss_fn).step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_replace_batch_norm_preserves_timm_activation():
    layer = torchlot.replace_batch_norm(timm.layers.BatchNormAct2d(8))
    x = torch.randn(3, 8, 2, 2)
    torch.testing.assert_close(layer(x), F.group_norm(x, 2).relu())
