"""Saves a chat model with seeded random weights to a directory, with no download."""

import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

directory = sys.argv[1]
words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(1000)}, unk_token="w0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w2")
tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
tokenizer.save_pretrained(directory)
torch.manual_seed(0)
shape = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
config = LlamaConfig(vocab_size=1000, num_hidden_layers=4, eos_token_id=1, **shape)
LlamaForCausalLM(config).save_pretrained(directory)
