from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fla
from fla.linearization import text_rows
from tests.serving.support import chat_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 257, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
TOKENS = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256, "tie_word_embeddings": True}


@pytest.fixture(scope="session")
def text():
    return " ".join(topics["specialnames"].split())


@pytest.fixture(scope="session")
def rows(text):
    return text_rows([text], chat_tokenizer(), 32)[:-16]


@pytest.fixture(scope="session")
def held_out(text):
    return text_rows([text], chat_tokenizer(), 32)[-16:]


@pytest.fixture(scope="session")
def teacher_folder(rows, tmp_path_factory):
    """A Llama that has learned to spell a little, so that its attention means something."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES, **TOKENS, initializer_range=0.1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    for _ in range(100):
        ids = rows[torch.randint(len(rows), (8,))].long()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("teacher")
    model.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def teacher(teacher_folder):
    return fla.from_transformers(teacher_folder).eval()
