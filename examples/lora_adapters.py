"""K LoRA adapters on one frozen transformer. A member maps names to an adapter's tensors.

The transformer here is tiny and random, so that nothing is downloaded. For a real one, use
AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

import dcl_fast as dcl

torch.manual_seed(0)
shape = {
    "vocab_size": 16,
    "n_embd": 32,
    "n_layer": 1,
    "n_head": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
base = GPT2LMHeadModel(GPT2Config(**shape, initializer_range=0.1))
lora = LoraConfig(
    r=8, lora_alpha=16, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True
)
names = ["member0", "member1", "member2"]
model = get_peft_model(base, lora, adapter_name=names[0])
for name in names[1:]:
    model.add_adapter(name, lora)

# Mappings, because PEFT freezes every adapter but the active one.
members = [
    {key.replace(f".{name}.", "."): p for key, p in model.named_parameters() if f".{name}." in key}
    for name in names
]
optimizers = [torch.optim.AdamW(member.values(), 0.01) for member in members]
communicator = dcl.Communicator(members, every=10)


def counting(rows: int) -> torch.Tensor:
    return (torch.randint(16, (rows, 1)) + torch.arange(8)) % 16


for _ in range(100):
    for name, optimizer in zip(names, optimizers, strict=True):
        model.set_adapter(name)
        tokens = counting(16)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    communicator.step()

tokens = counting(64)
guesses = model.eval()(tokens).logits.argmax(2)
print(f"accuracy {(guesses[:, :-1] == tokens[:, 1:]).float().mean():.3f}")
