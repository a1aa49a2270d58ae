"""Saves a chat model with seeded random weights to a directory, with no download.

Arguments: the directory, and the size of the weights in GiB. With 0 the model is tiny.
"""

import math
import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

directory, gib = sys.argv[1], float(sys.argv[2])
words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(1000)}, unk_token="w0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w2")
tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
tokenizer.save_pretrained(directory)
torch.manual_seed(0)
shape = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
layers = 4
if gib:
    width, inner = 4096, 11008
    shape = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 32}
    layer_bytes = 2 * (4 * width * width + 3 * width * inner)
    layers = math.ceil(gib * 2**30 / layer_bytes)
config = LlamaConfig(vocab_size=1000, num_hidden_layers=layers, eos_token_id=1, **shape)
# A CPU would take a minute to draw billions of random numbers.
with torch.device("cuda" if gib else "cpu"):
    model = LlamaForCausalLM(config)
model.to(torch.bfloat16 if gib else torch.float32).save_pretrained(directory)
