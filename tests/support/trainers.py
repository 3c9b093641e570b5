"""Settings and a tokenizer for tests that run a trainer."""

import tokenizers
import transformers

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}


def word_tokenizer(size=100):
    """The word "7" is token 7."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(size)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
