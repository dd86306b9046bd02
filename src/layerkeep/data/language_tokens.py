"""A row of text, tokenized and scored as TRL's SFTTrainer does by default."""

from typing import Any

from layerkeep.data.readers.language_rows import LanguageRow
from layerkeep.system.errors import LayerkeepError, explaining

_UNSCORED = -100


def labelled_tokens(row: LanguageRow, tokenizer: Any) -> tuple[list[int], list[int]]:
    """The row's tokens, and their labels."""
    prompt, tokens = _tokens(row, tokenizer)
    # A token that spans the prompt's end counts as the completion's.
    unscored = len(prompt)
    while prompt[:unscored] != tokens[:unscored]:
        unscored -= 1
    return tokens, [_UNSCORED] * unscored + tokens[unscored:]


def _tokens(row: LanguageRow, tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those of the prompt, and those of the whole row."""

    def encoded(text: str, is_templated: bool = False) -> list[int]:
        has_start = is_templated or (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        return list(tokenizer(text, add_special_tokens=not has_start, verbose=False)["input_ids"])

    if isinstance(row.completion, str):
        whole, end = f"{row.prompt}{row.completion}", tokenizer.eos_token or ""
        return encoded(str(row.prompt)), encoded(whole) + [tokenizer.eos_token_id] * (not whole.endswith(end))
    if not tokenizer.chat_template:
        raise LayerkeepError(
            f"{row.place} holds messages, and the tokenizer has no chat template. Save the tokenizer that "
            "was trained with into the tuned model's folder, or give the rows as text."
        )

    def templated(messages: list[Any], is_open: bool) -> list[int]:
        options = {**row.template_options, "add_generation_prompt": is_open, "tokenize": False}
        text, last = tokenizer.apply_chat_template(messages, **options), messages[-1]
        # Many templates pass over a role that they do not know.
        if last["role"] in ("human", "gpt") and "".join(str(last["content"]).split()[-1:]) not in text:
            raise ValueError(f"it leaves out the role {last['role']}")
        return encoded(text, is_templated=True)

    with explaining((Exception,), f"The chat template does not take {row.place}", "Mend or remove the row."):
        prompt = templated(list(row.prompt), True) if row.prompt else []
        return prompt, templated([*row.prompt, *row.completion], False)
