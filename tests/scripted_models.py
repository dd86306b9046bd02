"""Language models that read bytes: random ones, and ones whose answers a function decides."""

import tiny_language_models as tiny
import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_MARKS = ["<end>", "<system>", "<user>", "<assistant>"]
SIZE = len(_MARKS) + 256


def byte_tokenizer(template=TEMPLATE):
    spellings = [*_MARKS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(spellings)}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(_MARKS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token="<end>", chat_template=template
    )


def scripted(reply, tokenizer=None):
    """A model for `with_scripts`. `reply` gives the answer to a whole prompt."""
    model = tiny.llama(SIZE, max_position_embeddings=512)
    model.reply, model.words = reply, tokenizer or byte_tokenizer()
    return model


def with_scripts(monkeypatch):
    """Puts the scripts in place of the decoding loop, which has tests of its own."""

    def decode(model, rows, choose, padding, most_steps):
        for place, row in enumerate(rows):
            text = model.words.decode(row)
            mark = "<assistant>" if "<assistant>" in text else "\nA:"
            cut = text.rindex(mark) + len(mark)
            answer = model.words.encode(model.reply(text[:cut]) + "<end>")
            for token in answer[len(model.words.encode(text[cut:])) :][:most_steps]:
                if choose([place], torch.zeros(1, SIZE).index_fill_(1, torch.tensor(token), 1)) == [None]:
                    break

    monkeypatch.setattr("layerkeep.assessing.abilities.answering.decode", decode)
