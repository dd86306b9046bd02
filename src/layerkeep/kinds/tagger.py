"""Taggers and masked language models, with an answer for each token of the input."""

from layerkeep.kinds.kind import Kind


class Tagger(Kind):
    name = "tagger"
    endings = ("ForTokenClassification",)
    likelihood = "masked-lm"


class MaskedLM(Tagger):
    name = "masked language model"
    endings = ("ForMaskedLM",)
    writes_text = True
